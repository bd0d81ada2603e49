"""What the trainer and our actor tell each other about an update."""

from dataclasses import dataclass
from typing import Any

import numpy as np

ORDER = "orarl_order"  # in `meta_info`
IS_ORACLE, TEACHER_LOG_PROBS = "orarl_is_oracle", "orarl_teacher_log_probs"
OPD_SHARE = "orarl_opd_share"  # the weight of each of a row's tokens in its update's OPD term, on its rank
COLUMNS = (IS_ORACLE, TEACHER_LOG_PROBS, OPD_SHARE)


@dataclass(frozen=True)
class UpdateOrder:
    skipped_old_pass: bool
    has_several_updates: bool  # so the student moves away from its `old_log_probs`
    advantage_clip: float  # OPD's


def pool_opd_metrics(metrics: dict[str, Any], repeats: int) -> dict[str, float]:
    """Take each micro-batch's OPD figures out of `metrics`, and return those over the step's tokens.

    `opd/tokens` is an update's, so their sum is divided by `repeats`.
    """
    parts = {name: metrics.pop(name) for name in list(metrics) if name.startswith("opd/")}
    if not parts:
        return {}
    tokens = parts.pop("opd/tokens")
    pooled = {name: float(np.average(values, weights=tokens)) for name, values in parts.items()}
    variances = parts["opd/advantage_std"] ** 2 + (parts["opd/advantage_mean"] - pooled["opd/advantage_mean"]) ** 2
    spread = float(np.average(variances, weights=tokens) ** 0.5)
    return pooled | {"opd/advantage_std": spread, "opd/tokens": float(tokens.sum() / repeats)}
