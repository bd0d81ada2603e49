"""EasyR1's own example, with its YAML, prompt format and reward function, on a tiny model that starts at random."""

import pytest

from tests.easyr1.launching import ACTOR, train


def test_the_module_and_the_estimator_are_all_that_changes(tmp_path, examples):
    pytest.importorskip("mathruler")
    (tmp_path / "examples").symlink_to(examples)
    (tmp_path / "format.jinja").write_text("{{ content }}")  # a long instruction only slows the tiny model
    records = [{"problem": f"Say {digit}", "answer": str(digit)} for digit in (3, 7)]
    small = "data.max_prompt_length=16", "data.max_response_length=28", "data.format_prompt=format.jinja"
    small += f"{ACTOR}.micro_batch_size_per_device_for_update=10", f"{ACTOR}.optim.lr=1e-2", "trainer.max_steps=120"
    small += "trainer.val_freq=-1", "trainer.save_freq=-1", "worker.rollout.val_override_config.temperature=0"
    small += "algorithm.disable_kl=true", "algorithm.orarl.oracle_boost=1", "algorithm.orarl.oracle.bare=always"
    run = train(tmp_path, records, "config=examples/config.yaml", "algorithm.adv_estimator=orarl", *small)
    assert "the oracle '<think></think>\\\\boxed{" in run.log
    assert run.steps[1]["orarl/oracle_score_min"] == 1
    assert (run.steps[0]["val/accuracy_reward"], run.steps[120]["val/accuracy_reward"]) == (0, 1)
    assert (tmp_path / "run/global_step_120/actor/huggingface/config.json").exists()
