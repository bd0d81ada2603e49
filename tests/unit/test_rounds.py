"""The budget of rollouts, against a reference that samples one round of all groups at a time."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from orarl.training.rounds import Rounds

from orarl.config import SamplingSettings
from orarl.oracles.finding import OracleText
from orarl.oracles.oracle import Oracle
from orarl.training.rows import Prompt

ADAPTIVE = SamplingSettings(adaptive=True)
USABLE = Oracle("a sample", OracleText("4", "a test"), [5])
NEVER = 99


def begin(successes, rollouts=8, settings=ADAPTIVE, reward_range=(0, 1)):
    """`successes` has the round in which each group first succeeds, or None for a group with an oracle."""
    prompts = [Prompt(USABLE if first is None else USABLE.withheld("bare"), reward_range) for first in successes]
    return Rounds(settings, rollouts, prompts)


def play(successes, rollouts=8, choose=lambda running: running[0]):
    """Return each group's rollouts. `choose` picks the running group whose round ends next."""
    rounds, running = begin(successes, rollouts), list(range(len(successes)))
    counts = [1] * len(successes)
    while running:
        assert rounds.is_sampling
        running.remove(group := choose(running))
        rounds.end(group, [0.1, float(counts[group] == successes[group])])
        for granted in rounds.begin_next():
            counts[granted] += 1
            running.append(granted)
    assert not rounds.is_sampling
    return [count * rounds.size for count in counts]


def in_lockstep(successes, rollouts):
    size = min(4, rollouts)
    counts = [size] * len(successes)
    for number in range(1, 2 * rollouts // size):
        for group, first in enumerate(successes):
            if first is not None and first > number and sum(counts) + size <= rollouts * len(successes):
                counts[group] += size
    return counts


def test_a_group_without_an_oracle_goes_on_until_it_succeeds_or_has_twice_its_share():
    assert play([None, 1, 3, None, NEVER, 2]) == [4, 4, 12, 4, 16, 8]


def test_where_all_fail_all_get_an_equal_share():
    assert play([NEVER] * 5) == [8] * 5


@given(st.lists(st.none() | st.integers(1, 9), min_size=1, max_size=12), st.integers(1, 16), st.randoms())
def test_the_mean_never_exceeds_the_budget_and_the_order_of_ending_changes_nothing(successes, rollouts, rng):
    counts = play(successes, rollouts, rng.choice)
    assert sum(counts) <= rollouts * len(successes)
    assert counts == in_lockstep(successes, rollouts)


def test_a_slow_group_holds_up_no_round_that_the_budget_is_sure_to_cover():
    rounds = begin([NEVER, NEVER, None, None])
    for group in (2, 3):
        rounds.end(group, [0])
    granted = []
    for _ in range(3):  # Group 0 is still in its first round, and may yet need two of the four spare ones.
        rounds.end(1, [0])
        granted.append(rounds.begin_next())
    assert granted == [[1], [1], []]
    rounds.end(0, [1])
    assert rounds.begin_next() == [1]


@pytest.mark.parametrize(("scores", "goes_on"), [([-1, 0.9], True), ([-1, 1], False), ([], False)])
def test_only_the_full_score_is_a_success_and_a_round_that_failed_whole_is_the_last(scores, goes_on):
    rounds = begin([NEVER], reward_range=(-1, 1))
    rounds.end(0, scores)
    assert bool(rounds.begin_next()) is goes_on


def test_without_the_setting_there_is_one_round_of_all_rollouts():
    rounds = begin([NEVER, NEVER], settings=SamplingSettings())
    assert (rounds.size, rounds.has_further_rounds) == (8, False)
