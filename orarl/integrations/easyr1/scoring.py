"""EasyR1's reward manager, changed so that a response on which the function fails gets NaN and the run goes on."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

from verl.workers.reward import AutoRewardManager

from orarl.errors import MissingExtra, excerpt
from orarl.integrations.easyr1 import patches
from orarl.rewards.failures import as_score, describe_failure, time_limit
from orarl.tasks.formats import assume_open_think_block

logger = logging.getLogger(__name__)

TIMEOUT_KEY, THINKS_KEY = "orarl_timeout", "orarl_starts_in_think_block"  # The manager gets only `worker.reward`.
_SCORE = "overall"

Scores = dict[str, Any]


class RewardManager(AutoRewardManager):
    def __init__(self, config: Any, tokenizer: Any) -> None:
        assume_open_think_block(getattr(config, THINKS_KEY, False))
        super().__init__(config, tokenizer)
        self._function: Callable[[Any], Any] = self.reward_fn
        self._takes_batches = self.reward_type == "batch"
        self._timeout: float = getattr(config, TIMEOUT_KEY, 0)
        if self._timeout:  # Only our trainer leaves such rows out.
            patches.GUARD_REWARD.set(self, reward_fn=self._score_all, reward_type="batch")

    def compute_strictly(self, rows: Any) -> Any:
        """Score oracles, whose errors the driver reports itself."""
        with patches.GUARD_REWARD.during(self, reward_fn=self._call):
            return self.compute_reward(rows)

    def _score_all(self, entries: Sequence[Any]) -> list[Scores]:
        scores = self._score_some(entries)
        blank = dict.fromkeys({_SCORE}.union(*filter(None, scores)), math.nan)
        return [blank if each is None else each for each in scores]

    def _score_some(self, entries: Sequence[Any]) -> list[Scores | None]:
        """Halve a batch that fails, until the rows at fault stand alone."""
        if len(entries) > 1 and not self._takes_batches:
            return [self._score_some([entry])[0] for entry in entries]
        try:
            return list(self._call(entries))
        except MissingExtra:
            raise
        except Exception as error:  # the user's function may raise anything
            if middle := len(entries) // 2:
                return [*self._score_some(entries[:middle]), *self._score_some(entries[middle:])]
            cause = describe_failure(error)
            logger.error("orarl: the response %s is left out, because %s.", excerpt(entries[0]["response"]), cause)
            return [None]

    def _call(self, entries: Sequence[Any]) -> list[Scores]:
        with time_limit(self._timeout * len(entries)):
            scores = self._function(list(entries)) if self._takes_batches else list(map(self._function, entries))
        for each in scores:
            as_score(each[_SCORE] if isinstance(each, dict) else each)
        return [{**each, _SCORE: each[_SCORE]} for each in scores]
