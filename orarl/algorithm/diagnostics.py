"""How a step's groups fared, whichever method planned it."""

import numpy as np

from orarl.algorithm.groups import Floats, Groups
from orarl.algorithm.plan import StepPlan
from orarl.config import EPS

FAILS_UP_TO = 0.1  # of the range, since a reward for the format alone is common


def describe_groups(groups: Groups, scores: Floats, plan: StepPlan) -> dict[str, float]:
    """`scores` are on the scale of [0, 1], and `plan` numbers the rows as `groups` does.

    A *better* rollout is above the mean of its group's rollouts, and is *punished* if its advantage is negative.
    """
    sampled, policy = ~groups.is_oracle, groups.policy
    present = policy.sizes > 0
    metrics = {"all_failed_fraction": float((policy.max(scores[sampled])[present] <= FAILS_UP_TO + EPS).mean())}
    if groups.is_oracle.any():
        is_better, is_punished, is_kept = np.zeros((3, len(scores)), bool)
        with np.errstate(invalid="ignore"):  # a group may have lost all its rows
            is_better[sampled] = policy.centre(scores[sampled]) > EPS
            by_plain_row = is_better & (groups.centre(scores) < -EPS)
        is_kept[plan.keep], is_punished[plan.keep] = True, plan.advantages < -EPS
        counts = {"rollouts": is_better, "punished_by_plain_row": by_plain_row}
        counts |= {"kept": is_better & is_kept, "punished": is_better & is_punished}
        metrics |= {f"better_{name}": float(flags.sum()) for name, flags in counts.items()}
        for part, whole in (("punished_by_plain_row", "rollouts"), ("punished", "kept")):
            if counts[whole].any():
                metrics[f"better_{part}_fraction"] = float(counts[part].sum() / counts[whole].sum())
    return {f"groups/{name}": value for name, value in metrics.items()}
