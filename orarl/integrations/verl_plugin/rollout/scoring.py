"""Gives every failure of the reward function the same path: the row is left out, and the log names its sample.

The V1 trainer leaves out a row whose agent loop raises. RayPPOTrainer would end, so there the row gets the score NaN,
and our trainer leaves it out.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from orarl.config import read_settings
from orarl.rewards.failures import Hung, NoScore, as_score, describe_failure
from orarl.samples.sample import describe

logger = logging.getLogger(__name__)

_EXTRA = "reward_extra_info"


class GuardedScoring:
    """Scores the rows of one agent loop worker."""

    def __init__(self, worker: Any) -> None:
        self._worker, self._last_score_at = worker, 0.0
        self._timeout = read_settings(worker.config.algorithm.get("orarl")).time.reward_timeout
        self._extra_names: set[str] = set()

    async def score(self, compute: Callable[[], Awaitable[None]], output: Any, row: dict[str, Any]) -> None:
        try:
            await self._wait(asyncio.ensure_future(compute()))
            if output.reward_score is not None or self._worker.reward_loop_worker_handles is not None:
                output.reward_score = as_score(output.reward_score)
            self._extra_names.update(output.extra_fields.get(_EXTRA, ()))
        except Exception as error:  # the user's function may raise anything
            is_ours = isinstance(error, NoScore)
            cause = describe_failure(getattr(error, "cause", error))  # Ray wraps what the function raised.
            message = f"A response to [{describe(row)}] is left out, because {cause}."
            if self._worker.config.trainer.use_v1:
                raise NoScore(message) from (None if is_ours else error)
            logger.error("orarl: %s", message, exc_info=not is_ours)
            output.reward_score, output.extra_fields[_EXTRA] = math.nan, {}

    def fill_extras(self, outputs: Sequence[Any]) -> None:
        """Give each row that has no score the further values of the others, because verl makes columns of them."""
        for output in outputs:
            if output.reward_score is not None and math.isnan(output.reward_score):
                output.extra_fields[_EXTRA] = dict.fromkeys(self._extra_names, math.nan)

    async def _wait(self, call: "asyncio.Future[None]") -> None:
        """A row may wait in a long queue, so it has hung only if no other row gets its score either."""
        started = time.monotonic()
        while not call.done():
            left = max(started, self._last_score_at) + self._timeout - time.monotonic()
            if left <= 0:
                call.cancel()
                raise Hung.after(self._timeout)
            await asyncio.wait([call], timeout=left)
        self._last_score_at = time.monotonic()
        call.result()
