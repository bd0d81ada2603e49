"""EasyR1's own example, with its YAML, prompt format and reward function, on a tiny model that starts at random."""

from statistics import fmean

import pytest

from tests.easyr1.launching import ACTOR, train


def test_the_module_and_the_estimator_are_all_that_changes(tmp_path, examples):
    pytest.importorskip("mathruler")
    (tmp_path / "examples").symlink_to(examples)
    (tmp_path / "format.jinja").write_text("{{ content }}")  # a long instruction only slows the tiny model
    records = [{"problem": f"Say {digit}", "answer": str(digit)} for digit in (3, 7)]
    small = "data.max_prompt_length=16", "data.max_response_length=28", "data.format_prompt=format.jinja"
    small += f"{ACTOR}.micro_batch_size_per_device_for_update=10", f"{ACTOR}.optim.lr=4e-3", "trainer.max_steps=120"
    small += "trainer.val_freq=20", "trainer.save_freq=-1", "worker.rollout.val_override_config.temperature=0"
    small += "algorithm.disable_kl=true", "algorithm.orarl.oracle_boost=4", "algorithm.orarl.oracle.bare=always"
    run = train(tmp_path, records, "config=examples/config.yaml", "algorithm.adv_estimator=orarl", *small)
    assert "the oracle '<think></think>\\\\boxed{" in run.log
    assert run.steps[1]["orarl/oracle_score_min"] == 1
    # Once it has learnt, Adam now and then overshoots, and the processor's rounding decides at which steps.
    accuracies = [run.steps[step]["val/accuracy_reward"] for step in range(0, 121, 20)]
    assert (accuracies[0], max(accuracies)) == (0, 1)
    assert fmean(run.steps[step]["reward/accuracy"] for step in range(81, 121)) > 0.5
    assert (tmp_path / "run/global_step_120/actor/huggingface/config.json").exists()
