"""DAPO's group filtering in the V1 trainer, with the switch and with the fast paths alone."""

import pytest

from tests.e2e.scripting import FIRST_DIGIT, SWITCH, assert_step, by_text, plan_of, train_on_queues
from tests.tiny_model import make_model
from tests.verl_data import row
from tests.whole_batch import assert_same_gradient

# Each prompt's oracle and rollouts. A step takes three prompts, and asks for two more for each that it drops.
GROUPS = {
    "Solved.": ("9 right", ["9 a", "9 b"]),
    "Failed.": ("9 right", ["0 a", "0 bb"]),
    "Failed, with a wrong oracle.": ("0 wrong", ["0 a", "0 b"]),
    "Varied, with an oracle that raises.": ("raise", ["2 a", "7 bb"]),
    "Failed, with an oracle that raises.": ("raise", ["0 a", "0 b"]),
    "Alike, below the oracle.": ("9 right", ["5 a", "5 bb"]),
    **{f"Solved, {number}.": ("9 right", ["9 a", "9 b"]) for number in range(12)},
}
FILTER = (
    FIRST_DIGIT,
    "actor_rollout_ref.rollout.n=2",
    "data.train_batch_size=3",
    "++algorithm.filter_groups={enable:true,metric:reward}",
)


def launch(folder, groups, *overrides, **options):
    rows = [row("mine", prompt, "9", oracle=oracle) for prompt, (oracle, _) in groups.items()]
    return train_on_queues(
        folder, rows, {prompt: texts for prompt, (_, texts) in groups.items()}, *overrides, **options
    )


def assert_saves_failed_groups(run):
    expected = plan_of("Varied, with an oracle that raises.", ["2 a", "7 bb"])
    for prompt in ("Failed.", "Alike, below the oracle."):
        expected |= plan_of(prompt, GROUPS[prompt][1], "9 right")
    assert_step(run, make_model().double(), expected)
    metrics = run.metrics(1)
    assert (metrics["orarl/groups_saved"], metrics["orarl/oracles_rejected"]) == (2, 1)
    assert metrics["training/filter_groups/evicted_samples"] >= 3
    assert metrics["critic/score/mean"] == pytest.approx((2 + 7 + 5 + 5) / 9 / 6)


def test_a_failed_group_stays_only_for_its_oracle_and_a_solved_one_is_dropped(tmp_path):
    assert_saves_failed_groups(launch(tmp_path, GROUPS, SWITCH, *FILTER))


@pytest.mark.slow
def test_the_same_holds_for_a_value_that_the_reward_function_adds(tmp_path):
    names = "reward.custom_reward_function.name=compute_accuracy", "algorithm.filter_groups.metric=acc"
    refills = "trainer.v1.sampler.sync_refill_failed_groups=true"
    assert_saves_failed_groups(launch(tmp_path, GROUPS, SWITCH, *FILTER, *names, refills))


@pytest.mark.slow
def test_grpo_with_the_fast_paths_filters_as_stock_does(tmp_path_factory):
    groups = GROUPS | {"Solved, 0.": ("9", ["0 a", "9 b"]), "Solved, 1.": ("9", ["3 a", "1 bbb"])}
    stock, fast = (
        launch(tmp_path_factory.mktemp("grpo"), groups, "algorithm.adv_estimator=grpo", *FILTER, presets=presets)
        for presets in ([], ["fast"])
    )
    [rows], [stock_rows] = fast.calls("train", 1), stock.calls("train", 1)
    assert by_text(rows) == pytest.approx(by_text(stock_rows))
    assert {prompt for prompt, _ in by_text(rows)} == {
        "Varied, with an oracle that raises.",
        "Solved, 0.",
        "Solved, 1.",
    }
    assert_same_gradient(*fast.gradients(1), *stock.gradients(1))
