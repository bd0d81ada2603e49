"""Chooses the rows of each group that are worth a training pass."""

from dataclasses import dataclass

import numpy as np

from orarl.algorithm.groups import Flags, Floats, Groups, Ints
from orarl.config import EPS, OraRLConfig, trains_rollouts

# Advantages are ranked in steps of this size, so that the rounding error of float32 rewards picks no row.
RESOLUTION = 1e-7
_WEIGHTLESS_BELOW = 0.02  # of the largest advantage in the group


@dataclass(frozen=True)
class Selection:
    keep: Ints  # ascending row numbers
    fills: Flags  # (rows,), true on the rollouts that are kept only to fill a vacancy


def select_rows(groups: Groups, advantages: Floats, config: OraRLConfig, kept_whole: Flags) -> Selection:
    """Keep each oracle and its group's strongest positive and negative rollouts. The next strongest fill any gap.

    With the default quota of one positive and two negatives:

        advantage   0.5  -0.1   0.2  -0.4  -0.2  oracle
        kept        yes    no    no   yes   yes     yes

    The groups that `kept_whole` marks lose no row, and nor does one with no more rollouts than the quota.
    """
    steps = np.rint(advantages / RESOLUTION)
    sampled = np.flatnonzero(~groups.is_oracle)
    # Complex numbers sort by their real part (the group) and then by their imaginary part (the largest size first).
    # Ties go to the earlier row. Unlike lexsort, this takes linear time when each group's rows are adjacent.
    ranked = sampled[np.argsort(groups.of_row[sampled] - 1j * np.abs(steps[sampled]), kind="stable")]
    by_rank = groups.take(ranked)
    sign = np.sign(steps[ranked])

    if config.prune and trains_rollouts(config):
        chosen = _first(by_rank, sign > 0, config.keep_positive) | _first(by_rank, sign < 0, config.keep_negative)
        chosen |= kept_whole[by_rank.of_row]
        fills = _first(by_rank, ~chosen, config.keep_positive + config.keep_negative - by_rank.sum(chosen))
        chosen |= fills
        chosen |= _first(by_rank, ~chosen, np.where(groups.has_oracle, 0, 1))  # One replaces a missing oracle.
    else:
        chosen = np.full(len(ranked), trains_rollouts(config))
        fills = np.zeros(len(ranked), bool)

    kept = groups.is_oracle.copy()
    kept[ranked[chosen]] = True
    is_fill = np.zeros(len(kept), bool)
    is_fill[ranked[fills]] = True
    return Selection(np.flatnonzero(kept), is_fill)


def find_weighty(kept: Groups, advantages: Floats) -> Flags:
    """Mark the rows whose final advantage is not 0, nor next to nothing beside the largest in their group.

    One rollout of the step stays in any case, because a host's passes and metrics need one.
    """
    sizes = np.abs(advantages)
    is_weighty = sizes > np.maximum(_WEIGHTLESS_BELOW * kept.max(sizes)[kept.of_row], EPS)
    if not (is_weighty & ~kept.is_oracle).any():
        is_weighty[np.argmin(kept.is_oracle)] = True
    return is_weighty


def describe_selection(groups: Groups, advantages: Floats, selection: Selection) -> dict[str, float]:
    kept = np.zeros(len(advantages), bool)
    kept[selection.keep] = True
    sign, chosen, fills = np.sign(np.rint(advantages / RESOLUTION)), kept & ~groups.is_oracle, kept & selection.fills
    metrics = {
        "selection_groups": (groups.sum(kept) > 0).sum(),
        "keep_per_group": kept.sum() / len(groups.ids),
        "kept_rows": kept.sum(),
        "dropped_rows": (~kept).sum(),
        "effective_keep_ratio": kept.mean(),
        "oracle_rows_forced": (kept & groups.is_oracle).sum(),
        "positive_policy_rows_kept": (sign[chosen] > 0).sum(),
        "negative_policy_rows_kept": (sign[chosen] < 0).sum(),
        "zero_policy_rows_kept": (sign[chosen] == 0).sum(),
        "cross_sign_fallback_rows": (sign[fills] != 0).sum(),
        "zero_fallback_rows": (sign[fills] == 0).sum(),
    }
    if not kept.all():
        metrics["abs_advantage_dropped_mean"] = np.abs(advantages[~kept]).mean()
    return {name: float(value) for name, value in metrics.items()}


def _first(groups: Groups, eligible: Flags, quota: int | Floats | Ints) -> Flags:
    """Mark each group's first `quota` eligible rows. The rows must be sorted by group."""
    counts = groups.sum(eligible)
    in_earlier_groups = np.cumsum(counts) - counts
    return eligible & (np.cumsum(eligible) <= (in_earlier_groups + quota)[groups.of_row])
