import numpy as np
import pytest

from orarl import OraRLConfig, OraRLError, plan_step
from orarl.oracles.finding import OracleText
from orarl.oracles.oracle import Oracle
from orarl.training.screening import Planner, Prompt

GOOD = ([0.1, 0.9, 0.4, 0.2], 1.0)


def plan(*groups, ranges=None, max_penalty=0, step=1, penalties=0):
    """Each group is its rollouts' scores and its oracle's, or None where that row never came back."""
    ranges = ranges or [(0, 1)] * len(groups)
    prompts = [Prompt(Oracle(f"sample {n}", OracleText("a", "a test"), [5]), r) for n, r in enumerate(ranges)]
    rows = [(number, False, score) for number, (scores, _) in enumerate(groups) for score in scores]
    rows += [(number, True, score) for number, (_, score) in enumerate(groups) if score is not None]
    numbers, flags, scores = zip(*rows, strict=True)
    screened = Planner(OraRLConfig(), max_penalty).screen(
        prompts, np.array(numbers), flags, np.array(scores, float), step
    )
    return screened.plan(np.array(penalties))


@pytest.mark.parametrize("bad_score", [0, None])
def test_a_group_with_a_bad_oracle_trains_as_one_without(bad_score):
    result = plan(GOOD, (GOOD[0], bad_score))
    expected = plan_step([*GOOD[0], *GOOD[0], 1], [0] * 4 + [1] * 4 + [0], [False] * 8 + [True], OraRLConfig())
    assert result.keep.tolist() == expected.keep.tolist()
    assert result.advantages == pytest.approx(expected.advantages)
    assert result.metrics["orarl/oracles_rejected"] == 1


def test_a_beaten_oracle_stays_and_is_counted():
    result = plan((GOOD[0], 0.5))
    assert 4 in result.keep
    assert result.metrics["orarl/oracles_beaten"] == 1


def test_each_group_has_its_own_range():
    signed = ([2 * score - 1 for score in GOOD[0]], 1.0)
    expected = plan(GOOD, GOOD).advantages
    assert plan(GOOD, signed, ranges=[(0, 1), (-1, 1)]).advantages == pytest.approx(expected)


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


def test_a_group_that_lost_too_many_rollouts_is_left_out_and_named(caplog):
    result = plan(([0.3, 0.6], 1.0), GOOD)
    assert set(result.keep) < {2, 3, 4, 5, 7}
    assert result.metrics["orarl/groups_left_out"] == 1
    assert "sample 0] is left out" in caplog.text
    with pytest.raises(OraRLError, match="no group is left"):
        plan(([0.3, 0.6], 1.0))


def test_a_nan_reward_names_its_sample():
    with pytest.raises(OraRLError, match="sample 1"):
        plan(GOOD, ([0.1, float("nan"), 0.4], 1.0))
