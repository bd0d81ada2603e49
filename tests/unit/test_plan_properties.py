"""What the method promises, on any batch."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orarl import OraRLConfig, plan_step

rewards = st.sampled_from([0.0, 0.5, 1.0]) | st.floats(0, 1, width=32)
configs = st.builds(
    OraRLConfig,
    gain_gamma=st.floats(0, 2),
    oracle_cap_ratio=st.none() | st.floats(0, 3),
    keep_positive=st.integers(1, 2),
    keep_negative=st.integers(0, 2),
    rms_match=st.booleans(),
    rms_min_scale=st.floats(0, 1),
    prune=st.booleans(),
)


@st.composite
def batches(draw):
    """Shuffled rows of (reward, group, is_oracle). Some groups have no oracle, and some oracles are beaten."""
    rows = []
    for group in range(draw(st.integers(1, 4))):
        rows += [(reward, group, False) for reward in draw(st.lists(rewards, min_size=1, max_size=9))]
        if draw(st.integers(0, 4)):
            rows.append((draw(st.just(1.0) | rewards), group, True))
    return draw(st.permutations(rows))


def plan_rows(rows, config):
    return plan_step(*zip(*rows, strict=True), config)


def kept_groups(rows, config):
    """For each group: the kept advantages before and after the correction, and their oracle flags."""
    plan = plan_rows(rows, config)
    _, groups, is_oracle = (np.array(column)[plan.keep] for column in zip(*rows, strict=True))
    before = plan.advantages_before_selection[plan.keep]
    members = {group: groups == group for _, group, _ in rows}
    return {group: (before[own], plan.advantages[own], is_oracle[own]) for group, own in members.items()}


@given(batches(), configs)
def test_a_corrected_group_sums_to_zero(rows, config):
    for _, after, _ in kept_groups(rows, config).values():
        assert abs(after.sum()) < 1e-9


@given(batches(), configs)
def test_every_oracle_is_kept_and_never_negative(rows, config):
    oracles = np.concatenate([after[is_oracle] for _, after, is_oracle in kept_groups(rows, config).values()])
    assert len(oracles) == sum(is_oracle for *_, is_oracle in rows)
    assert (oracles >= 0).all()


@given(batches(), configs)
def test_the_correction_never_amplifies(rows, config):
    for before, after, _ in kept_groups(rows, config).values():
        assert np.linalg.norm(after) <= np.linalg.norm(before) + 1e-12


@given(batches(), configs)
def test_every_group_keeps_the_same_number_of_rows(rows, config):
    for group, (_, after, _) in kept_groups(rows, config).items():
        size = sum(id_ == group for _, id_, _ in rows)
        assert len(after) == min(size, 1 + config.keep_positive + config.keep_negative if config.prune else size)


@given(batches(), configs)
def test_the_best_rollout_is_not_punished_however_far_ahead_the_oracle_is(rows, config):
    before = plan_rows(rows, config).advantages_before_selection
    for group in {id_ for _, id_, _ in rows}:
        sampled = [row for row, (_, id_, is_oracle) in enumerate(rows) if id_ == group and not is_oracle]
        assert before[max(sampled, key=lambda row: rows[row][0])] >= 0


@given(batches(), configs, st.permutations(range(4)))
def test_neither_the_order_of_groups_nor_their_interleaving_matters(rows, config, order):
    adjacent = sorted(rows, key=lambda row: order[row[1]])  # stable, so each group keeps its own order
    interleaved = kept_groups(rows, config)
    for group, columns in kept_groups(adjacent, config).items():
        np.testing.assert_array_equal(columns, interleaved[group])
    assert plan_rows(adjacent, config).metrics == pytest.approx(plan_rows(rows, config).metrics)


@given(batches(), configs)
def test_a_group_does_not_depend_on_the_others(rows, config):
    alone = kept_groups([row for row in rows if row[1] == 0], config)
    np.testing.assert_array_equal(alone[0], kept_groups(rows, config)[0])
