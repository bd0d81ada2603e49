from dataclasses import replace

import numpy as np
import pytest
import torch

from orarl import OraRLConfig, OraRLError, plan_step
from orarl.models.passes.packing import TokenRow
from orarl.training.rows import NO_RANGE, Row, RowKind, RowNote
from tests.stepping import make_step

GOOD = ([0.1, 0.9, 0.4, 0.2], 1.0)


def plan(*groups, step=1, penalties=None, **options):
    made = make_step(*groups, number=step, has_kl_in_reward=penalties is not None, kl=penalties, **options)
    return replace(made.plan, metrics=made.metrics)


def test_groups_of_any_size_are_each_planned_as_if_alone():
    groups = [GOOD, ([0.0, 0.3, 0.8], 0.9), ([n / 11 for n in range(9)], None)]
    step, alone = make_step(*groups, prompts_per_update=1), []
    for scores, oracle in groups:
        rewards = scores if oracle is None else [*scores, oracle]
        is_oracle = np.arange(len(rewards)) == len(scores)
        alone.append(plan_step(rewards, [0] * len(rewards), is_oracle, OraRLConfig()).advantages)
    for rows, expected in zip(step.updates, alone, strict=True):
        assert step.advantages[rows] == pytest.approx(expected)


def test_the_workers_are_told_each_row_s_kind_and_name():
    step = make_step(GOOD)
    notes = step.instructions.notes
    assert [note.kind.value for note in notes] == ["sampled"] * 3 + ["oracle", "padding", "padding"]
    assert [note.name.rpartition(", ")[2] for note in notes[:4]] == [
        "rollout 1",
        "rollout 2",
        "rollout 4",
        "the oracle",
    ]


@pytest.mark.parametrize(("kind", "sampled"), [(RowKind.SAMPLED, [1, 1, 0, 1]), (RowKind.ORACLE, [0, 0, 0, 0])])
def test_only_a_rollout_s_own_turns_count_as_sampled(kind, sampled):
    trained, own = torch.tensor([[1, 0, 0, 1, 0], [1, 1, 0, 1, 0]])  # a rejected token, a tool's token and padding
    row = Row.from_host(RowNote("", kind), TokenRow(torch.ones(2), torch.ones(4)), trained, own)
    assert (row.trained.tolist(), row.sampled.tolist()) == ([1, 0, 0, 1], sampled)


@pytest.mark.parametrize("bad_score", [0, None])
def test_a_group_with_a_bad_oracle_trains_as_one_without(bad_score):
    result = plan(GOOD, (GOOD[0], bad_score))
    expected = plan_step([*GOOD[0], *GOOD[0], 1], [0] * 4 + [1] * 4 + [0], [False] * 8 + [True], OraRLConfig())
    assert result.keep.tolist() == expected.keep.tolist()
    assert result.advantages == pytest.approx(expected.advantages)
    assert result.metrics["orarl/oracles_rejected"] == 1


def test_an_oracle_that_a_rollout_clearly_beats_does_not_train():
    beaten, near = plan(([0, 1, 0, 0], 0.2)), plan((GOOD[0], 0.8))
    assert beaten.advantages == pytest.approx(plan(([0, 1, 0, 0], None), step=2).advantages)
    assert [(4 in result.keep, result.metrics["orarl/oracles_beaten"]) for result in (beaten, near)] == [(0, 1), (1, 0)]


def test_scores_beyond_a_range_that_is_only_assumed_do_not_enlarge_the_advantages():
    assert plan(([0, 10, 5], None), step=2).advantages == pytest.approx(plan(([0, 1, 0.5], None), step=2).advantages)


def test_each_group_has_its_own_range():
    signed = ([2 * score - 1 for score in GOOD[0]], 1.0)
    expected = plan(GOOD, GOOD).advantages
    assert plan(GOOD, signed, ranges=[(0, 1), (-1, 1)]).advantages == pytest.approx(expected)


def test_without_a_range_no_scale_or_offset_of_a_group_s_scores_matters():
    expected = plan(([0, 0.5, 0.25], 1.0), ([0.0, 1.0, 0.5], 0.95), ([0, 0], 0.5)).advantages[:8]
    result = plan(([-9, -7, -8], -5.0), ([100, 300, 200], 290.0), ([3, 3], 3.0), ranges=[NO_RANGE] * 3, max_penalty=1)
    assert result.advantages[[0, 1, 2, 3, 4, 5]] == pytest.approx(expected[:6])
    assert (result.advantages[[6, 7, 10]].tolist(), result.metrics["orarl/oracles_rejected"]) == ([0, 0, 0], 0)


def test_a_kl_penalty_moves_the_rewards_within_their_range_and_rejects_no_oracle():
    penalties = np.array([0.4, 0.2, -0.6, 0, 2.5])
    result = plan(([2 * score - 1 for score in GOOD[0]], 1.0), ranges=[(-1, 1)], penalties=penalties)
    scores = np.array([*GOOD[0], 1])
    expected = plan_step(scores - penalties / 2, [0] * 5, [False] * 4 + [True], OraRLConfig(), scores=scores)
    assert result.advantages == pytest.approx(expected.advantages)
    assert result.metrics["orarl/oracles_rejected"] == 0


def test_mostly_bad_oracles_stop_only_a_run_s_first_step_and_not_a_resumed_one():
    with pytest.raises(OraRLError, match="1 of the first step's 1 oracles"):
        plan((GOOD[0], 0))
    assert plan((GOOD[0], 0), step=3).metrics["orarl/oracles_rejected"] == 1


def test_a_length_penalty_widens_the_range_and_lets_no_wrong_oracle_in():
    penalised = [3 * score - 2 for score in GOOD[0]]
    result = plan((penalised, 1), (penalised, -1), ranges=[(-1, 1)] * 2, max_penalty=1)
    assert result.advantages == pytest.approx(plan(GOOD, (GOOD[0], 0)).advantages)
    assert (result.metrics["orarl/oracles_rejected"], result.metrics["orarl/reward_out_of_range_fraction"]) == (1, 0)


def test_only_a_group_that_lost_all_its_rollouts_is_left_out_and_named(caplog):
    result = plan(([], 1.0), ([0.3], 1.0))
    assert result.keep.tolist() == [0, 2]
    assert result.metrics["orarl/groups_left_out"] == 1
    assert "sample 0] is left out" in caplog.text
    with pytest.raises(OraRLError, match="no group is left"):
        plan(([], 1.0))


def test_a_single_rollout_without_a_baseline_has_its_score_as_in_verl_s_grpo():
    result = plan(([0.3], None), ([0.0, 1.0], None), uses_oracles=False)
    assert result.advantages == pytest.approx([0.3, -(0.5**0.5), 0.5**0.5], abs=1e-5)


def test_a_nan_reward_names_its_sample():
    with pytest.raises(OraRLError, match="sample 1"):
        plan(GOOD, ([0.1, float("nan"), 0.4], 1.0))
