"""Asks the V1 trainer's agent loops for a step's rollouts and oracles, and says which group each stored row is in.

verl numbers the rows of one request from 0 under the request's uid. Each further round therefore has a uid of its own.
"""

import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import transfer_queue as tq
from tensordict import TensorDict
from transfer_queue import KVBatchMeta
from verl.utils import tensordict_utils

from orarl.integrations.verl_plugin import switch
from orarl.integrations.verl_plugin.rollout.oracle_loop import Group
from orarl.integrations.verl_plugin.trainer import patches, stored_rows
from orarl.training.rounds import Rounds
from orarl.training.rows import RowKind

_PARTITION = "train"


class _Request(NamedTuple):
    group: int
    order: int  # A group's later round has a higher number.
    rollouts: int  # The session after these replays the oracle, if the request has one.


class V1Sampling:
    def __init__(self, prompts: TensorDict, submit: Callable[[TensorDict], object], manager: Any) -> None:
        """`prompts` is the step's batch. `submit` is verl's method that hands a batch to the agent loop `manager`."""
        self._prompts, self._submit, self._manager = prompts, submit, manager
        self.requests: dict[str, _Request] = {}  # by uid
        self._rounds = [0] * len(prompts)  # how many each group has begun

    def begin(self, rollouts: Sequence[int], oracles: Sequence[list[int]]) -> None:
        """Start each prompt's first rollouts, and one more session for each oracle that has tokens."""
        self._request(self._prompts, range(len(self._prompts)), rollouts, oracles)

    def add_rounds(self, rounds: Rounds, poll_seconds: float) -> None:
        """Follow the rounds, and start each further one as soon as it is granted. Return when all have ended."""
        running = list(self.requests)
        while rounds.is_sampling:
            time.sleep(poll_seconds)
            tags = tq.kv_list(_PARTITION)[_PARTITION]
            ended = {uid for uid in running if tags[uid]["status"] in ("finished", "failure")}
            running = [uid for uid in running if uid not in ended]
            for uid, scores in self._read_scores(ended, tags).items():
                rounds.end(self.requests[uid].group, scores)
            if groups := rounds.begin_next():
                batch = tensordict_utils.index_select_tensor_dict(self._prompts, groups)
                uids = [str(uuid.uuid4()) for _ in groups]
                tensordict_utils.assign_non_tensor_stack(batch, "uid", uids)
                self._request(batch, groups, [rounds.size] * len(groups), [[] for _ in groups])
                running += uids

    def place(self, key: str) -> tuple[int, int, int]:
        """Return a stored row's group, round and session, by which the rows sort into the order of the data."""
        uid, session = stored_rows.split_key(key)
        return self.requests[uid].group, self.requests[uid].order, session

    def kind(self, key: str) -> RowKind:
        uid, session = stored_rows.split_key(key)
        return RowKind.ORACLE if session == self.requests[uid].rollouts else RowKind.SAMPLED

    def _request(
        self, batch: TensorDict, groups: Sequence[int], rollouts: Sequence[int], oracles: Sequence[list[int]]
    ) -> None:
        workers, column = self._manager.agent_loop_workers, []
        first = len(self.requests) % len(workers)
        for uid, group, count, oracle in zip(batch["uid"], groups, rollouts, oracles, strict=True):
            self.requests[uid] = _Request(group, len(self.requests), count)
            sessions, earlier = count + bool(oracle), self._rounds[group]
            column.append(Group(sessions=sessions, oracle_ids=oracle, earlier_rounds=earlier, stores_pixels=True))
            self._rounds[group] += 1
        tensordict_utils.assign_non_tensor_stack(batch, "__rollout_n__", [group["sessions"] for group in column])
        tensordict_utils.assign_non_tensor_stack(batch, switch.GROUP_COLUMN, column)
        tensordict_utils.assign_non_tensor_stack(batch, "agent_name", [switch.ORACLE_LOOP] * len(batch))
        with patches.TAKE_TURNS.during(self._manager, agent_loop_workers=[*workers[first:], *workers[:first]]):
            self._submit(batch)

    def _read_scores(self, uids: set[str], tags: dict[str, dict[str, object]]) -> dict[str, list[float]]:
        """Return the scores of these requests' rollouts. A rollout that failed has no stored row."""
        scores: dict[str, list[float]] = {uid: [] for uid in uids}
        expected = (f"{uid}_{session}_0" for uid in uids for session in range(self.requests[uid].rollouts))
        if keys := [key for key in expected if key in tags]:
            rows = KVBatchMeta(keys=keys, tags=[tags[key] for key in keys], partition_id=_PARTITION)
            for key, score in zip(keys, stored_rows.read_scores(rows), strict=True):
                scores[stored_rows.split_key(key)[0]].append(score)
        return scores
