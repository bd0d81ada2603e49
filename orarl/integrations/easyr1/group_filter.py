"""Keeps EasyR1's online filtering from dropping a failed group that its oracle can teach.

EasyR1 keeps a group if the mean of the reward function's `filter_key` lies between `filter_low` and `filter_high`. It
is given a column of ours to filter by. That holds the function's own values, except in a saved group, where it holds
the middle of the two bounds. So EasyR1 still does all the dropping and refilling.
"""

from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
import ray
from verl.protocol import DataProto

from orarl.errors import OraRLError, suggest
from orarl.integrations.easyr1.dataset import NUMBER
from orarl.oracles.oracle import SCORE_TOLERANCE
from orarl.training.rows import Prompt

COLUMN = "orarl_filter"


class GroupFilter:
    """Stands in for the reward manager while one step samples."""

    def __init__(self, manager: Any, config: Any, read_prompts: Callable[[Iterable[int]], list[Prompt]]) -> None:
        self._manager, self._read_prompts, self._rollouts = manager, read_prompts, config.worker.rollout.n
        self._key = config.algorithm.filter_key
        self._bounds = config.algorithm.filter_low, config.algorithm.filter_high
        self.saved: dict[str, Prompt] = {}  # by the group's uid
        self.compute_reward = SimpleNamespace(remote=lambda batch: ray.put(self._score(batch)))

    def _score(self, batch: DataProto) -> tuple[Any, dict[str, list[float]]]:
        token_scores, parts = ray.get(self._manager.compute_reward.remote(batch))
        if self._key not in parts:
            raise OraRLError(
                f"The reward function gives no algorithm.filter_key={self._key}. {suggest(self._key, parts)}"
            )
        values = np.array(parts[self._key], float).reshape(-1, self._rollouts)
        best_scores = token_scores.sum(-1).reshape(values.shape).amax(1).tolist()
        uids, numbers = (batch.non_tensor_batch[name][:: self._rollouts] for name in ("uid", NUMBER))
        failed = np.flatnonzero(values.mean(1) <= self._bounds[0])
        for group, prompt in zip(failed, self._read_prompts(numbers[failed]), strict=True):
            oracle = prompt.oracle
            if oracle.fault is None and oracle.rank > best_scores[group] + SCORE_TOLERANCE:
                values[group] = np.mean(self._bounds)
                self.saved[uids[group]] = prompt
        return token_scores, {**parts, COLUMN: values.ravel().tolist()}
