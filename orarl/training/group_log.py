"""A few whole groups of a run, for its report. They are text, so they go beside the trainer's file log.

Both logs keep their earlier steps when a run resumes. The hosts would empty the file.
"""

import contextlib
import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from orarl.algorithm.groups import Floats, Groups, Ints
from orarl.algorithm.plan import StepPlan
from orarl.samples.sample import FORMAT_KEY
from orarl.training.rows import Prompt

logger = logging.getLogger(__name__)

FORMAT, SUFFIX = 1, ".groups.jsonl"
EASYR1_LOG = "experiment_log.jsonl"
_EVERY = 50  # a group is logged at each multiple of this step, and at the powers of two below it


def rewind(path: Path, step: int) -> None:
    """Cut the log after its last whole line of this step or an earlier one. A new run passes -1."""
    with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
        end = position = 0
        for line in file:
            position += len(line)
            with contextlib.suppress(ValueError, LookupError, TypeError):
                if json.loads(line)["step"] > step:
                    break
                end = position if line.endswith(b"\n") else end
        file.truncate(end)


def append(path: Path, line: str) -> None:
    """Add a whole line or, if the disk is full, nothing."""
    with path.open("ab", buffering=0) as file:
        end, rest = file.tell(), f"{line}\n".encode()
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError:
            file.truncate(end)
            raise


@dataclass(frozen=True)
class GroupRow:
    response: str
    is_oracle: bool
    reward: float
    advantage: float  # before the selection
    trained_with: float | None  # the advantage after the correction, or None if the row was dropped


@dataclass(frozen=True)
class LoggedGroup:
    step: int
    task: str
    prompt: str
    rows: list[GroupRow]


def beside(log: Path) -> Path:
    return log.with_suffix(SUFFIX)


def rewind_logs(log: Path, step: int) -> None:
    """Remove the steps after this one from a host's log and from the group log beside it."""
    rewind(log, step)
    rewind(beside(log), step)


class GroupLog:
    def __init__(self, log: Path) -> None:
        self._path = beside(log)
        self._is_started = False  # Each launch logs its first step.

    def add(
        self,
        step: int,
        prompts: Sequence[Prompt],
        groups: Groups,
        scores: Floats,
        plan: StepPlan,
        read_responses: Callable[[Ints], list[str]],
    ) -> None:
        """If the step is due, log its first group whose rollouts differ in score, or else its first group."""
        is_due = step % _EVERY == 0 or (step < _EVERY and step.bit_count() == 1)
        if self._is_started and not is_due:
            return
        rollouts, rollout_scores = groups.policy, scores[~groups.is_oracle]
        differs = rollouts.max(rollout_scores) > -rollouts.max(-rollout_scores)  # the highest exceeds the lowest
        number = int(np.argmax(differs))
        trained_with = dict(zip(plan.keep.tolist(), plan.advantages.tolist(), strict=True))
        members, before = np.flatnonzero(groups.of_row == number), plan.advantages_before_selection
        rows = [
            GroupRow(text, bool(groups.is_oracle[row]), float(scores[row]), before[row], trained_with.get(row))
            for row, text in zip(members.tolist(), read_responses(members), strict=True)
        ]
        group = LoggedGroup(step, prompts[number].task, prompts[number].text, rows)
        try:
            append(self._path, json.dumps({FORMAT_KEY: FORMAT, **asdict(group)}))
        except OSError as error:  # a missing example is no reason to stop the run
            logger.warning("orarl: cannot log a group of step %d in %s: %s.", step, self._path, error.strerror)
        self._is_started = True
