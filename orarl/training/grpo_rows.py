"""A step's rows under `adv_estimator=grpo`: no oracle, none dropped, and the host's own advantages."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from orarl.algorithm.diagnostics import describe_groups
from orarl.algorithm.groups import Flags, Floats, Groups, Ints
from orarl.algorithm.plan import StepPlan, to_unit_range
from orarl.config import OraRLConfig

Estimator = Callable[[Tensor, Tensor, Ints], tuple[Tensor, Tensor]]  # (rewards, mask, groups) to (advantages, returns)


@dataclass(frozen=True, eq=False)
class GrpoRows:
    """Stands in for `ScoredRows`."""

    groups: Groups
    scores: Floats
    ranges: Floats  # (rows, 2)
    estimate: Estimator
    config = OraRLConfig(prune=False)

    @property
    def usable(self) -> Flags:
        return np.ones(len(self.scores), bool)

    def plan(self, penalties: Floats | float = 0.0) -> StepPlan:
        rewards = torch.tensor(self.groups.finite_column("rewards", self.scores - penalties)).float()[:, None]
        advantages, _ = self.estimate(rewards, torch.ones_like(rewards), self.groups.of_row)
        values = advantages[:, 0].double().numpy()
        plan = StepPlan(np.arange(len(values)), values, values, {})
        return replace(plan, metrics=describe_groups(self.groups, to_unit_range(self.scores, *self.ranges.T), plan))
