"""The rollouts of tests/scripted.py under verl. tests/easyr1/test_scripted.py holds EasyR1 to the same."""

import json

import pytest

from tests import scripted
from tests.e2e.launching import PROBES, train_tiny_model
from tests.e2e.reference import real
from tests.tiny_model import make_tokenizer
from tests.verl_data import row


@pytest.mark.slow
def test_the_kept_rows_and_their_advantages(tmp_path):
    (tmp_path / "script.json").write_text(json.dumps({prompt: texts for prompt, (_, texts) in scripted.GROUPS.items()}))
    rows = [row("mine", prompt, oracle, index=0) for prompt, (oracle, _) in scripted.GROUPS.items()]
    overrides = ["algorithm.adv_estimator=orarl", f"actor_rollout_ref.rollout.n={scripted.N}"]
    overrides += ["actor_rollout_ref.model.external_lib=[spy,script]", "trainer.total_training_steps=1"]
    run = train_tiny_model(tmp_path, rows, *overrides, f"reward.custom_reward_function.path='{PROBES / 'script.py'}'")
    [update], decode = run.calls("train", 1), make_tokenizer().decode
    trained = {(r["key"][0], decode(r["responses"][:-1])): r["advantages"][0] for r in real(update)}
    assert trained == pytest.approx(scripted.planned_advantages(), abs=1e-6)
    assert run.metrics(1).items() >= scripted.FAULTS.items()
