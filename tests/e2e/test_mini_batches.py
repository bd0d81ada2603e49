"""One launch with several updates in a step, another quota, a column of oracles, LoRA and a checkpoint."""

import pytest

from tests.e2e.launching import CUSTOM_REWARD, KEEP_BARE, LEGACY, V1, train_tiny_model
from tests.e2e.reference import assert_scored_by, planned_advantages, trained_advantages
from tests.tiny_model import make_model
from tests.verl_data import row

SOLUTIONS = {"a": "=a", "bb": "=bb", "ccc": "=ccc", "d": "raise"}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=[V1, LEGACY])
def run(tmp_path_factory, request):
    return train_tiny_model(
        tmp_path_factory.mktemp("mini_batches"),
        [row("mine", f"Say {truth}.", truth, index=0, split="train") | {"worked": t} for truth, t in SOLUTIONS.items()],
        "algorithm.adv_estimator=orarl",
        request.param,
        "++algorithm.orarl.oracle.key=worked",
        "++algorithm.orarl.keep_negative=1",
        CUSTOM_REWARD,
        KEEP_BARE,
        "actor_rollout_ref.rollout.n=5",
        "actor_rollout_ref.rollout.calculate_log_probs=false",
        "actor_rollout_ref.actor.ppo_mini_batch_size=2",
        "actor_rollout_ref.actor.use_kl_loss=true",
        "actor_rollout_ref.model.lora_rank=4",
        "trainer.balance_batch=false",
        "trainer.save_freq=2",
        "trainer.default_local_dir=checkpoints",
    )


@pytest.mark.parametrize("step", [1, 2])
def test_a_step_has_as_many_updates_as_under_grpo_and_each_kept_row_trains_once(run, step):
    updates = run.calls("train", step)
    assert [len(rows) for rows in updates] == [6, 6]
    expected = planned_advantages(run.rollouts(step), {"a": 1, "bb": 1, "ccc": 1}, keep_negative=1)
    assert trained_advantages([*updates[0], *updates[1]]) == pytest.approx(expected, abs=1e-5)
    assert_scored_by(make_model(), updates[1], "ref_log_prob")


def test_an_oracle_that_breaks_the_reward_function_costs_its_group_nothing_else(run):
    assert (run.metrics(1)["orarl/oracles_rejected"], len(run.rollouts(1))) == (1, 4 * 5)
    assert "The reward function cannot read this." in run.log
    assert "the oracle 'raise', from the column worked, could not be scored" in run.log


def test_verl_saves_its_usual_checkpoint(run):
    assert (run.folder / "checkpoints/latest_checkpointed_iteration.txt").read_text() == "2"
    assert (run.folder / "checkpoints/global_step_2/actor/model_world_size_1_rank_0.pt").stat().st_size > 0
