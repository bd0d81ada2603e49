"""What all steps of a run have in common."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from orarl.algorithm.groups import Ints
from orarl.config import Objective, Settings
from orarl.oracles.oracle import OracleLedger
from orarl.teachers.served import ServedTeachers
from orarl.training.clock import Clock
from orarl.training.demonstration_stream import DemonstrationStream
from orarl.training.group_log import GroupLog
from orarl.training.lost_rollouts import LostRollouts
from orarl.training.oracle_memory import OracleMemory

Estimator = Callable[[Tensor, Tensor, Ints], tuple[Tensor, Tensor]]  # (scores, mask, groups) to (advantages, returns)


@dataclass(eq=False, kw_only=True)
class TrainingRun:
    settings: Settings
    demonstrations: DemonstrationStream
    prompts_per_update: int
    folder: str  # where the checkpoints go
    memory: OracleMemory
    grpo: Estimator  # the host's own estimator
    uses_oracles: bool = True
    has_kl_in_reward: bool = False
    max_penalty: float = 0.0  # the most that the host takes off a score for the response's length
    group_log: GroupLog | None = None
    served: ServedTeachers | None = None

    def __post_init__(self) -> None:
        self.ledger, self.lost = OracleLedger(), LostRollouts()
        self.nonfinite_folder = os.path.abspath(os.path.join(self.folder, "nonfinite"))  # for the guard's batches
        self.clock = Clock(self.settings.time)
        self.unlogged: dict[str, float] = {}  # the metrics of the first stage

    @property
    def objective(self) -> Objective:
        """The next step's objective. A run that distils first trains on the teacher and the rewards in turn."""
        objective = self.settings.objective
        if not objective.opd.first:
            return objective
        if self.memory.distillation_rate is None:
            return replace(objective, opd=replace(objective.opd, weight=0.0))
        return replace(objective, opd=replace(objective.opd, task_weight=0.0))

    def take_unlogged(self) -> dict[str, float]:
        """Return the first stage's metrics once, so that they are logged with the first step."""
        metrics, self.unlogged = self.unlogged, {}
        return metrics
