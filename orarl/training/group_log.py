"""A few whole groups of a run, for its report. They are text, so they go beside the trainer's file log."""

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from orarl.algorithm.groups import Floats, Groups, Ints
from orarl.algorithm.plan import StepPlan
from orarl.data.schema import FORMAT_KEY
from orarl.training.screening import Prompt

logger = logging.getLogger(__name__)

FORMAT, SUFFIX = 1, ".groups.jsonl"
EASYR1_LOG = "experiment_log.jsonl"
_EVERY = 50  # steps. Before that, at the powers of two.


@dataclass(frozen=True)
class GroupRow:
    response: str
    is_oracle: bool
    reward: float
    advantage: float  # before the selection
    trained_with: float | None  # None where it was dropped


@dataclass(frozen=True)
class LoggedGroup:
    step: int
    task: str
    prompt: str
    rows: list[GroupRow]


def beside(log: Path) -> Path:
    return log.with_suffix(SUFFIX)


class GroupLog:
    def __init__(self, log: Path) -> None:
        self._path, self._mode = beside(log), "w"  # the trainers start their own log afresh too

    def add(
        self,
        step: int,
        prompts: Sequence[Prompt],
        groups: Groups,
        scores: Floats,
        plan: StepPlan,
        read_responses: Callable[[Ints], list[str]],
    ) -> None:
        """At some steps, the first group whose rollouts differ in reward, or else the first."""
        if self._mode == "a" and step % _EVERY and (step > _EVERY or step & (step - 1)):
            return
        differ = groups.policy.sd(scores[~groups.is_oracle]) if groups.policy.sizes.all() else groups.policy.sizes
        number, trained = (
            int(np.argmax(differ > 0)),
            dict(zip(plan.keep.tolist(), plan.advantages.tolist(), strict=True)),
        )
        numbers = np.flatnonzero(groups.of_row == number)
        rows = [
            GroupRow(
                text, bool(groups.is_oracle[n]), float(scores[n]), plan.advantages_before_selection[n], trained.get(n)
            )
            for n, text in zip(numbers.tolist(), read_responses(numbers), strict=True)
        ]
        group = LoggedGroup(step, prompts[number].task, prompts[number].text, rows)
        try:
            with self._path.open(self._mode, encoding="utf-8") as file:
                print(json.dumps({FORMAT_KEY: FORMAT, **asdict(group)}), file=file)
        except OSError as error:  # not worth the run
            logger.warning("orarl: cannot log a group of step %d in %s: %s.", step, self._path, error.strerror)
        self._mode = "a"
