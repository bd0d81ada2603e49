"""Counts a run's seconds of training, in both stages and without validation, and ends a run that has a time limit."""

import contextlib
import time
from collections.abc import Iterator
from typing import NamedTuple

from orarl.config import TimeSettings

ONLY_AT_THE_END = 1_000_000_000  # With any frequency, a host validates after its last step.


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
