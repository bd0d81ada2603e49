"""Commands that train what their user meant only because the launch sets something for them."""

import json

import pytest

from tests.e2e.launching import CUSTOM_REWARD, KEEP_BARE, TINY_RUN, run_verl, train_tiny_model, write_inputs
from tests.e2e.reference import real
from tests.e2e.scripting import SWITCH
from tests.tiny_model import make_tokenizer
from tests.verl_data import row

pytestmark = pytest.mark.slow


def test_a_correction_of_whole_sequences_beside_top_p_leaves_the_rollouts_their_weight(tmp_path):
    rows = [row("mine", f"Say {truth}.", truth, index=0, split="train", oracle=f"={truth}") for truth in "ab"]
    sampling = (f"actor_rollout_ref.rollout.{setting}" for setting in ("n=4", "top_p=0.85", "temperature=1"))
    correction = "algorithm.rollout_correction.rollout_is=sequence", "++algorithm.orarl.speed.skip_old_pass=false"
    run = train_tiny_model(tmp_path, rows, SWITCH, CUSTOM_REWARD, KEEP_BARE, *sampling, *correction)
    [trained] = run.calls("train", 1)
    assert max(len(each["responses"]) for each in trained) > 20
    assert [each["rollout_is_weights"][0] for each in real(trained)] == pytest.approx([1] * 8, abs=1e-3)


def test_a_function_that_wraps_ours_pays_no_unfinished_reasoning_even_under_stock_grpo(tmp_path):
    write_inputs(tmp_path, [row("math", "2 + 2?", "4", index=0)])
    tokenizer = make_tokenizer()
    tokenizer.chat_template += "{% if add_generation_prompt %}<think>{% endif %}"
    tokenizer.save_pretrained(tmp_path / "model")
    scores = {r"Maybe \boxed{4}, but": 0, r"Yes.</think>\boxed{4}": 1}
    (tmp_path / "queues.json").write_text(json.dumps({"2 + 2?": list(scores)}))
    (tmp_path / "mine.py").write_text("import orarl\ndef compute_score(**row): return orarl.compute_score(**row)")
    command = "algorithm.adv_estimator=grpo", "reward.custom_reward_function.path=mine.py", "data.train_batch_size=1"
    queued = "actor_rollout_ref.model.external_lib=queued", "actor_rollout_ref.rollout.n=2"
    run = run_verl(tmp_path, "+orarl=cpu", *TINY_RUN, *command, *queued, "trainer.total_training_steps=1")
    assert run.status == 0, run.log[-8000:]
    assert {each["output"]: each["score"] for each in run.rollouts(1).values()} == scores
