"""The advantages of the methods that OraRL is compared with."""

import numpy as np

from orarl.algorithm.advantages import Advantages
from orarl.algorithm.groups import Floats, Groups
from orarl.config import EPS


def baseline_advantages(groups: Groups, rewards: Floats, name: str) -> Advantages:
    """Treat the oracle as one more rollout for `grpo`, or give each oracle 1 and each rollout 0 for `sft`."""
    if name == "grpo":
        values = groups.centre(rewards) / (groups.sd(rewards) + EPS)[groups.of_row]
    else:
        values = groups.is_oracle.astype(np.float64)
    return Advantages(values, np.zeros(len(groups.ids)), {"groups": float(len(groups.ids))})
