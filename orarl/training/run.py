"""What all steps of a run have in common: its settings, its clock, and its count of rollouts that were lost."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from orarl.algorithm.groups import Ints
from orarl.config import Objective, Settings, TimeSettings
from orarl.errors import OraRLError
from orarl.oracles.oracle import OracleLedger
from orarl.teachers.served import ServedTeachers
from orarl.training.demonstration_stream import DemonstrationStream
from orarl.training.group_log import GroupLog
from orarl.training.oracle_memory import OracleMemory
from orarl.training.rows import Prompt

logger = logging.getLogger(__name__)

ONLY_AT_THE_END = 1_000_000_000  # With any frequency, a host validates after its last step.
# The rows that fail are seldom a fair draw, as they may be the longest. So such a share biases what is learnt.
_MANY, _STEPS_IN_A_ROW = 0.2, 3
_NAMED = 5  # samples in a step
Estimator = Callable[[Tensor, Tensor, Ints], tuple[Tensor, Tensor]]  # (scores, mask, groups) to (advantages, returns)


class Pace(NamedTuple):
    last_step: int
    validates_every: int


class Clock:
    def __init__(self, settings: TimeSettings) -> None:
        self._settings = settings
        self.earlier = 0.0  # the seconds before the latest start, which include those before a resume
        self._started: float | None = None
        self._validations = self._steps = 0
        self._steps_began = 0.0

    def start(self) -> None:
        self._started = time.perf_counter()
        self.is_validation_due()  # Those of the time before a resume are past.

    @property
    def seconds(self) -> float:
        return self.earlier + (0 if self._started is None else time.perf_counter() - self._started)

    @property
    def used(self) -> float:
        """The share of the time limit that is used, which is 0 without a limit."""
        return self.seconds / self._settings.limit if self._settings.limit else 0.0

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_running, self.earlier, self._started = self._started is not None, self.seconds, None
        try:
            yield
        finally:
            self._started = time.perf_counter() if was_running else None

    def is_validation_due(self) -> bool:
        """Return True once in each part of the time limit but the last, at whose end the host validates anyway."""
        before, parts = self._validations, self._settings.validations
        self._validations = max(min(int(self.used * parts), parts - 1), 0)
        return self._validations > before

    def begin_steps(self) -> None:
        self._steps_began = self.seconds

    def end_step(self, step: int, pace: Pace) -> Pace:
        """Return the host's settings as they must be after this step's update, and before its validation.

        A host decides at a step's start whether it is the last, so the run ends with the step nearest to its limit.
        """
        self._steps += 1
        mean = (self.seconds - self._steps_began) / self._steps
        if self._settings.limit is not None and self.seconds + 1.5 * mean >= self._settings.limit:
            pace = pace._replace(last_step=min(pace.last_step, step + 1))
        if self._settings.validations:
            pace = pace._replace(validates_every=1 if self.is_validation_due() else ONLY_AT_THE_END)
        return pace


class LostRollouts:
    def __init__(self) -> None:
        self._bad_steps = 0

    def record(self, prompts: Sequence[Prompt], arrived: Ints, asked: Sequence[int]) -> dict[str, float]:
        """`arrived` and `asked` count each prompt's rollouts."""
        lost = np.maximum(np.array(asked) - arrived, 0)
        if not arrived.any():
            raise OraRLError("Every rollout failed, so no group is left to train on. Their errors are logged above.")
        summary = f"{lost.sum()} of the step's {sum(asked)} rollouts failed or got no score"
        names = "; ".join(f"{lost[n]} of [{prompts[n].oracle.sample}]" for n in np.flatnonzero(lost)[:_NAMED])
        self._bad_steps = self._bad_steps + 1 if lost.sum() > _MANY * sum(asked) else 0
        if self._bad_steps == _STEPS_IN_A_ROW:
            raise OraRLError(
                f"{summary}, and over {_MANY:.0%} did in each of the last {_STEPS_IN_A_ROW} steps. "
                f"Among them: {names}. Their errors are logged above. Give every response a finite number as its score."
            )
        if lost.any():
            logger.warning("orarl: %s, and are left out. Among them: %s.", summary, names)
        return {"orarl/rollouts_lost": float(lost.sum())}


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
