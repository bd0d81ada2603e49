"""What all steps of a run have in common, and the warm-up that comes before the first of them."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from orarl.algorithm.groups import Ints
from orarl.config import Settings
from orarl.teachers.served import ServedTeachers
from orarl.training.demonstration_stream import DemonstrationStream
from orarl.training.group_log import GroupLog
from orarl.training.instructions import Instructions
from orarl.training.oracle_memory import OracleMemory
from orarl.training.screening import Screen

logger = logging.getLogger(__name__)

Estimator = Callable[[Tensor, Tensor, Ints], tuple[Tensor, Tensor]]  # (scores, mask, groups) to (advantages, returns)


@dataclass(eq=False, kw_only=True)
class TrainingRun:
    settings: Settings
    demonstrations: DemonstrationStream
    prompts_per_update: int
    nonfinite_folder: str  # where the guard saves a batch whose loss or gradient is not finite
    memory: OracleMemory
    grpo: Estimator  # the host's own estimator
    uses_oracles: bool = True
    has_kl_in_reward: bool = False
    max_penalty: float = 0.0  # the most that the host takes off a score for the response's length
    group_log: GroupLog | None = None
    served: ServedTeachers | None = None

    def __post_init__(self) -> None:
        self.screen = Screen()
        self._warm_up_metrics: dict[str, float] = {}

    def warm_up(self, update: Callable[[Instructions, int], dict[str, float]]) -> None:
        """Train a new run on demonstrations alone. `update` has the workers make one update, and returns metrics."""
        objective = self.settings.objective
        steps = objective.offline.warmup_steps
        for number in range(steps):
            demonstrations = self.demonstrations.for_warm_up(number)
            metrics = update(Instructions(0, objective, [], 1, demonstrations, self.nonfinite_folder), number)
            figures = " ".join(f"{name}={value:.4g}" for name, value in metrics.items())
            logger.info("orarl: warm-up step %d of %d: %s", number + 1, steps, figures or "skipped")
            if "offline/nll" in metrics:
                self._warm_up_metrics.setdefault("offline/warmup_nll_first", metrics["offline/nll"])
                self._warm_up_metrics["offline/warmup_nll_last"] = metrics["offline/nll"]

    def take_warm_up_metrics(self) -> dict[str, float]:
        """Return the warm-up's metrics once, so that they are logged with the first step."""
        metrics, self._warm_up_metrics = self._warm_up_metrics, {}
        return metrics
