"""`plan_step` on small cases worked by hand, and on bad input."""

import math

import numpy as np
import pytest
import torch

from orarl import OraRLConfig, OraRLError, plan_step
from tests.plain_plan import plain_plan

GRADED = [0.9, 0.3, 0.6, 0.0, 0.2]


def plan_group(sampled, oracle=1.0, scores=None, **settings):
    rewards = sampled if oracle is None else [*sampled, oracle]
    is_oracle = [row == len(sampled) for row in range(len(rewards))]
    return plan_step(rewards, ["q"] * len(rewards), is_oracle, OraRLConfig(**settings), scores=scores)


def test_a_group_worked_by_hand():
    plan = plan_group(GRADED, gain_gamma=0)
    # The mean is 0.4, so w = 0.6² and the raw 0.72 is capped at 1.2 · 0.5.
    assert plan.advantages_before_selection == pytest.approx([0.5, -0.1, 0.2, -0.4, -0.2, 0.6])
    assert plan.keep.tolist() == [0, 3, 4, 5]
    centred = np.array([0.375, -0.525, -0.325, 0.475])
    assert plan.advantages == pytest.approx(centred * math.sqrt(0.1 / 0.186875), abs=1e-5)


def test_metrics_of_a_batch_worked_by_hand():
    """The group above, and one whose only negative row leaves a vacancy for a second positive."""
    rewards, ids = [*GRADED, 1, 1, 1, 1, 0, 1], "aaaaaabbbbb"
    plan = plan_step(rewards, list(ids), np.isin(range(11), [5, 10]), OraRLConfig(gain_gamma=0, oracle_boost=2))
    metrics = plan.metrics
    expected = {
        "groups": 2,
        "directional_gain_mean": 1,
        "directional_gain_max": 1,
        "best_positive_advantage_mean": (0.5 + 0.25) / 2,
        "oracle_gap_weight_mean": (0.36 + 0.0625) / 2,
        "oracle_advantage_raw_mean": (0.72 + 0.125) / 2,
        "oracle_cap_mean": (0.6 + 0.3) / 2,
        "oracle_advantage_capped_mean": (0.6 + 0.125) / 2,
        "oracle_cap_applied_fraction": 0.5,
        "selection_groups": 2,
        "keep_per_group": 4,
        "kept_rows": 8,
        "dropped_rows": 3,
        "effective_keep_ratio": 8 / 11,
        "oracle_rows_forced": 2,
        "positive_policy_rows_kept": 3,
        "negative_policy_rows_kept": 3,
        "zero_policy_rows_kept": 0,
        "cross_sign_fallback_rows": 1,
        "zero_fallback_rows": 0,
        "oracle_boost_mean": 0.36 + 0.0625,
        "oracle_advantage_mean": plan.advantages[np.isin(plan.keep, [5, 10])].mean(),  # as they train
        "abs_advantage_kept_mean": abs(plan.advantages).mean(),
        "abs_advantage_dropped_mean": (0.1 + 0.2 + 0.25) / 3,
        "reward_out_of_range_fraction": 0,
    }
    logged = {key.removeprefix("orarl/"): value for key, value in metrics.items() if "post_selection" not in key}
    assert logged == pytest.approx(expected, abs=1e-5)


def test_metrics_without_a_meaning_are_absent():
    metrics = plan_group(GRADED, oracle_cap_ratio=None, prune=False).metrics
    assert metrics["orarl/oracle_advantage_capped_mean"] == pytest.approx(0.72, abs=1e-5)
    assert metrics.keys().isdisjoint(["orarl/oracle_cap_mean", "orarl/abs_advantage_dropped_mean"])


def test_when_every_rollout_fails_the_oracle_is_the_signal():
    plan = plan_group([0.0] * 8)
    assert plan.keep.tolist() == [0, 1, 2, 8]
    assert plan.advantages == pytest.approx([-0.0125, -0.0125, -0.0125, 0.0375])
    assert plan.metrics["orarl/dropped_rows"] == 5


@pytest.mark.parametrize("reward", [0.1, 0.7, 1 / 3])
def test_equal_rewards_give_exactly_zero_and_keep_the_earliest_rows(reward):
    plan = plan_group([reward] * 7)
    assert plan.advantages_before_selection[:7].tolist() == [0.0] * 7
    assert plan.keep.tolist() == [0, 1, 2, 7]


def test_a_group_without_an_oracle_keeps_one_more_rollout_and_has_no_gain():
    plan = plan_group(GRADED, oracle=None)
    assert plan.advantages_before_selection == pytest.approx([0.5, -0.1, 0.2, -0.4, -0.2])
    assert plan.keep.tolist() == [0, 2, 3, 4]
    assert plan.advantages.sum() == pytest.approx(0)


def test_rewards_are_mapped_from_their_range():
    signed = plan_group([2 * reward - 1 for reward in GRADED], reward_range=(-1, 1))
    assert signed.advantages == pytest.approx(plan_group(GRADED).advantages)


def test_a_score_outside_the_range_is_reported():
    with pytest.warns(UserWarning, match="reward_range"):
        plan = plan_group([-1.0, 0.0, 1.0])
    assert plan.metrics["orarl/reward_out_of_range_fraction"] == 0.25


@pytest.mark.parametrize(
    ("scores", "shortfall"), [([0, 0, 0], 1), ([0, 0, 1], 0.6667), ([1, 1, 1], 0), ([0.1, 0.4, 0.7], 0.6)]
)
def test_a_boost_by_the_shortfall_fades_as_a_group_learns(scores, shortfall):
    difference = plan_group(scores, oracle_boost=2, boost_weight="shortfall").advantages - plan_group(scores).advantages
    assert difference == pytest.approx([0, 0, 0, 2 * shortfall], abs=1e-3)


def test_boost_is_added_to_the_oracle_after_the_correction():
    difference = plan_group(GRADED, oracle_boost=2).advantages - plan_group(GRADED).advantages
    assert difference == pytest.approx([0, 0, 0, 2 * 0.6**2], abs=1e-5)


def test_pruning_and_correction_can_be_turned_off():
    assert plan_group(GRADED, prune=False).keep.tolist() == list(range(6))
    assert plan_group([0.5], prune=False).keep.tolist() == [0, 1]
    plan = plan_group(GRADED, correct=False)
    assert plan.advantages.tolist() == plan.advantages_before_selection[plan.keep].tolist()


def test_the_gap_and_the_fallback_read_scores_not_penalised_rewards():
    plan = plan_group([-0.01, -0.03, -0.08], oracle=0.2, scores=[0, 0, 0, 1])
    assert plan.metrics["orarl/oracle_gap_weight_mean"] == pytest.approx(1, abs=1e-5)
    assert plan.metrics["orarl/post_selection_small_sigma_fallback"] == 1
    assert plan.advantages_before_selection[0] > 0 > plan.advantages_before_selection[2]


@pytest.mark.parametrize("convert", [np.array, torch.tensor, tuple])
def test_columns_may_be_arrays_or_tensors(convert):
    columns = [*GRADED, 1.0], [7] * 6, [0, 0, 0, 0, 0, 1]
    plan = plan_step(*map(convert, columns), OraRLConfig())
    assert plan.advantages == pytest.approx(plan_group(GRADED).advantages, abs=1e-6)


@pytest.mark.parametrize(
    ("rewards", "ids", "is_oracle", "message"),
    [
        ([0, math.nan, 0, 1], "bbbb", [0, 0, 0, 1], "Group 'b' has NaN or infinity"),
        ([0, 0, 0, math.inf], "bbbb", [0, 0, 0, 1], "Group 'b' has NaN or infinity"),
        ([0, 0, 0, 1, 1], "bbbbb", [0, 0, 0, 1, 1], "Group 'b' has more than one oracle"),
        ([0, 0, 0, 1], "aaab", [0, 0, 0, 1], "Group 'b' has an oracle but no sampled row"),
        ([0, 0, 1], "bbbb", [0, 0, 0, 1], r"rewards must have one entry per row \(4\)"),
        ([0, 0, 0, 1], "bbbb", [0, 0, 0, 2], "is_oracle must hold only true and false"),
        ([0, 0, 0, "good"], "bbbb", [0, 0, 0, 1], "rewards must hold one number per row"),
        ([], "", [], "no rows"),
    ],
)
def test_bad_batches_are_refused_by_name(rewards, ids, is_oracle, message):
    with pytest.raises(OraRLError, match=message):
        plan_step(rewards, list(ids), is_oracle, OraRLConfig())


@pytest.mark.parametrize("scores", [[0], [1], [0.4], [0, 0], [0, 1], [0.2, 0.7]])
@pytest.mark.parametrize("oracle", [[], [1]])
def test_a_group_with_fewer_rollouts_than_the_quota_keeps_them_all(scores, oracle):
    columns = [*scores, *oracle], [0] * len(scores + oracle), [False] * len(scores) + [True] * len(oracle)
    plan = plan_step(*columns, OraRLConfig())
    assert plan.keep.tolist() == list(range(len(scores + oracle)))
    assert plan.advantages == pytest.approx(list(plain_plan(*columns).values()))


@pytest.mark.parametrize(("score", "advantage"), [(0, 0.025), (0.9, 0.01), (1, 0)])
def test_a_single_rollout_loses_what_its_oracle_gains(score, advantage):
    plan = plan_step([score, 1], "aa", [False, True], OraRLConfig())
    assert plan.advantages == pytest.approx([-advantage, advantage], abs=1e-6)


def test_the_naive_baseline_standardises_the_oracle_with_its_group():
    config = OraRLConfig(advantages="grpo", prune=False, correct=False)
    plan = plan_step([0, 0.5, 1, 0.3, 0.3], list("aaabb"), [False, False, True, False, False], config)
    assert plan.keep.tolist() == [0, 1, 2, 3, 4]
    assert plan.advantages == pytest.approx([-1, 0, 1, 0, 0], abs=1e-5)


def test_sft_keeps_the_oracles_alone():
    config = OraRLConfig(advantages="sft")
    plan = plan_step([0.9, 0.4, 0.2], list("aab"), [False, True, False], config)
    assert (plan.keep.tolist(), plan.advantages.tolist()) == ([1], [1])
    assert plan_step([0.9], ["a"], [False], config).metrics["orarl/kept_rows"] == 0


@pytest.mark.parametrize(("reward", "options"), [(1e160, {}), (-1e308, {}), (1, {"reward_range": (0, 1e-300)})])
def test_a_reward_that_would_overflow_is_refused(reward, options):
    with pytest.raises(OraRLError, match="Group 0 has a reward of over 1e\\+30 times the width"):
        plan_step([0, 0, reward, 0, 1], [0] * 5, [0, 0, 0, 0, 1], OraRLConfig(**options))
