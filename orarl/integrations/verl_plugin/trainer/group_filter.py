"""Decides which groups the V1 trainer drops and samples afresh: as verl would, unless an oracle can teach them.

verl drops a group whose rows all have the same value of `filter_groups.metric`. It is shown only the rollouts here:

    rollouts    oracle      verl      here
    0  1  0     any         stays     stays
    1  1  1     1           dropped   dropped
    0  0  0     1           dropped   saved
    0  0  0     0, or none  dropped   dropped
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

from transfer_queue import KVBatchMeta

from orarl.integrations.verl_plugin.trainer import patches, v1_rows
from orarl.integrations.verl_plugin.trainer.v1_rows import TRAINING, V1Sampling
from orarl.oracles.oracle import SCORE_TOLERANCE

_SCORE = "reward"  # Under this name verl filters by the score, and under any other by a reward function's extra value.

Verdicts = tuple[set[str], set[str], set[str], Counter[float]]  # the stale, alike and failed groups, and a histogram


class GroupFilter:
    def __init__(self, buffer: Any, sampling: V1Sampling) -> None:
        """`buffer` is verl's replay buffer, which asks for the verdicts each time that it looks for finished groups."""
        self._buffer, self._sampling = buffer, sampling
        self.is_saved: dict[str, bool] = {}  # for each waiting group whose rollouts are alike
        patches.FILTER_ROLLOUTS.wrap(buffer, _terminal_eviction_reasons=self._judge)

    def _judge(self, stock: Callable[[int, str], Verdicts], global_steps: int, partition_id: str) -> Verdicts:
        if partition_id != TRAINING:
            return stock(global_steps, partition_id)
        rows, sampling = self._buffer.partitions[TRAINING], self._sampling
        finished, failures = self._buffer.finished_keys[TRAINING], self._buffer.failure_keys[TRAINING]
        whole = {uid for uid in failures if all(key in rows for key in sampling.rollout_keys(uid))}
        failures -= whole  # Only their oracle has failed, which costs a group nothing else.
        finished |= whole

        oracles = {key: rows.pop(key) for key in map(sampling.oracle_key, finished | failures) if key in rows}
        stale, alike, failed, _ = stock(global_steps, partition_id)
        rows.update(oracles)

        shared_values = self._buffer._dapo_classification_cache[TRAINING]
        self.is_saved = {uid: saved for uid, saved in self.is_saved.items() if uid in alike}
        self.is_saved |= self._find_saved({uid: shared_values[uid] for uid in alike - self.is_saved.keys()}, oracles)
        dropped = {uid for uid in alike if not self.is_saved[uid]}
        return stale, dropped, failed, Counter(shared_values[uid] for uid in dropped)

    def _find_saved(self, shared_values: dict[str, float], oracles: dict[str, Any]) -> dict[str, bool]:
        """Return for each of these groups whether it has a usable oracle that is better than all its rollouts."""
        is_saved = dict.fromkeys(shared_values, False)
        keys = [key for key in map(self._sampling.oracle_key, shared_values) if key in oracles]
        if not keys:
            return is_saved
        rows = KVBatchMeta(keys=keys, tags=[oracles[key] for key in keys], partition_id=TRAINING)
        scores, metric = v1_rows.read_scores(rows), self._buffer.filter_groups_metric
        values = scores if metric == _SCORE else v1_rows.read_reward_extra(rows, metric)
        for key, score, value in zip(keys, scores, values, strict=True):
            uid = self._sampling.group(key)
            prompt = self._sampling.prompts[uid]
            is_usable = prompt.oracle.scored(score, prompt.reward_range[0]).fault is None
            is_saved[uid] = is_usable and value > shared_values[uid] + SCORE_TOLERANCE
        return is_saved
