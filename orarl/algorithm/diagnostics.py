"""Metrics of a step's groups that mean the same under every method."""

import numpy as np

from orarl.algorithm.groups import Floats, Groups
from orarl.algorithm.plan import StepPlan
from orarl.config import EPS

FAILS_UP_TO = 0.1  # A rollout with at most this reward has failed, since the format alone often earns a little.


def describe_groups(groups: Groups, scores: Floats, plan: StepPlan) -> dict[str, float]:
    """Count failed groups and punished rollouts. `scores` are in [0, 1], and `plan` has the rows of `groups`.

    A *better* rollout is above the mean of its group's rollouts, and is *punished* if its advantage is negative.
    """
    sampled = ~groups.is_oracle
    rollouts = groups.policy
    present = rollouts.sizes > 0
    metrics = {"all_failed_fraction": float((rollouts.max(scores[sampled])[present] <= FAILS_UP_TO + EPS).mean())}
    if groups.is_oracle.any():
        is_better, is_punished, is_kept = np.zeros((3, len(scores)), bool)
        with np.errstate(invalid="ignore"):  # A group may have lost all its rows.
            is_better[sampled] = rollouts.centre(scores[sampled]) > EPS
            by_plain_row = is_better & (groups.centre(scores) < -EPS)
        is_kept[plan.keep] = True
        is_punished[plan.keep] = plan.advantages < -EPS
        counts = {"rollouts": is_better, "punished_by_plain_row": by_plain_row}
        counts |= {"kept": is_better & is_kept, "punished": is_better & is_punished}
        metrics |= {f"better_{name}": float(flags.sum()) for name, flags in counts.items()}
        for part, whole in (("punished_by_plain_row", "rollouts"), ("punished", "kept")):
            if counts[whole].any():
                metrics[f"better_{part}_fraction"] = float(counts[part].sum() / counts[whole].sum())
    return {f"groups/{name}": value for name, value in metrics.items()}
