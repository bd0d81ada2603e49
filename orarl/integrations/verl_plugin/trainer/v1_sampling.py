"""Asks the V1 trainer's agent loops for rollouts and oracles, and says which group each stored row is in.

verl numbers the rows of one request from 0 under the request's uid. Each further round therefore has a uid of its own,
and a group is known by the uid of its first. Under the asynchronous trainer, a group may outlive several steps.
"""

import itertools
import time
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import transfer_queue as tq
from tensordict import TensorDict
from transfer_queue import KVBatchMeta
from verl.utils import tensordict_utils

from orarl.integrations.verl_plugin import switch
from orarl.integrations.verl_plugin.rollout.replay import Group, describe_group, name_loop
from orarl.integrations.verl_plugin.trainer import patches, stored_rows
from orarl.integrations.verl_plugin.trainer.stored_rows import TRAINING
from orarl.training.rounds import UNSCORED, Rounds
from orarl.training.rows import Prompt, RowKind


class _Request(NamedTuple):
    group: str
    order: int  # A later request has a higher number.
    rollouts: int  # The session after these replays the oracle, if the request has one.


class V1Sampling:
    def __init__(self, submit: Callable[[TensorDict], object], manager: Any) -> None:
        """`submit` is verl's method that hands a batch to the agent loop `manager`."""
        self._submit, self._manager = submit, manager
        self.prompts: dict[str, Prompt] = {}  # by group, in the order of the data
        self.requests: dict[str, _Request] = {}  # by uid
        self._orders = itertools.count()

    def begin(self, batch: TensorDict, prompts: Sequence[Prompt], rollouts: Sequence[int]) -> None:
        """Start each prompt's first rollouts, and one more session for each oracle that has tokens."""
        self._latest = batch
        for uid, prompt, count in zip(batch["uid"], prompts, rollouts, strict=True):
            self.add_group(uid, prompt, count)
        groups = [describe_group(p, count, stores_pixels=True) for p, count in zip(prompts, rollouts, strict=True)]
        self._request(batch, groups)

    def add_group(self, uid: str, prompt: Prompt, rollouts: int) -> None:
        self.prompts[uid] = prompt
        self.requests[uid] = _Request(uid, next(self._orders), rollouts)

    def add_rounds(self, rounds: Rounds, poll_seconds: float, has_scores: bool) -> None:
        """Follow the latest batch, and start each further round as soon as it is granted. Return when all have ended.

        `has_scores` says whether a row is scored as soon as it ends.
        """
        firsts = list(self._latest["uid"])
        running, earlier = dict(zip(firsts, itertools.count(), strict=False)), Counter[int]()
        while rounds.is_sampling:
            time.sleep(poll_seconds)
            tags = tq.kv_list(TRAINING)[TRAINING]
            ended = {uid for uid in running if tags[uid]["status"] in ("finished", "failure")}
            for uid, scores in self._read_scores(ended, tags, has_scores).items():
                rounds.end(running.pop(uid), scores)
            if numbers := rounds.begin_next():
                uids, groups = [str(uuid.uuid4()) for _ in numbers], []
                for uid, number in zip(uids, numbers, strict=True):
                    running[uid] = number
                    earlier[number] += 1
                    self.requests[uid] = _Request(firsts[number], next(self._orders), rounds.size)
                    prompt = self.prompts[firsts[number]]
                    groups.append(
                        describe_group(prompt, rounds.size, stores_pixels=True, earlier_rounds=earlier[number])
                    )
                batch = tensordict_utils.index_select_tensor_dict(self._latest, numbers)
                tensordict_utils.assign_non_tensor_stack(batch, "uid", uids)
                self._request(batch, groups)

    def keep_only(self, uids: Collection[str]) -> None:
        """Forget the requests that have trained or were dropped."""
        self.requests = {uid: request for uid, request in self.requests.items() if uid in uids}
        self.prompts = {uid: prompt for uid, prompt in self.prompts.items() if uid in uids}

    def group(self, key: str) -> str:
        return self.requests[stored_rows.split_key(key)[0]].group

    def place(self, key: str) -> tuple[int, int, int]:
        """Return a stored row's group, round and session as numbers, which sort rows into the order of the data."""
        uid, session = stored_rows.split_key(key)
        request = self.requests[uid]
        return self.requests[request.group].order, request.order, session

    def kind(self, key: str) -> RowKind:
        uid, session = stored_rows.split_key(key)
        return RowKind.ORACLE if session == self.requests[uid].rollouts else RowKind.SAMPLED

    def rollout_keys(self, uid: str) -> list[str]:
        """Return the keys that a request's rollouts have. A rollout that failed has no stored row."""
        return [f"{uid}_{session}_0" for session in range(self.requests[uid].rollouts)]

    def oracle_key(self, uid: str) -> str:
        return f"{uid}_{self.requests[uid].rollouts}_0"

    def _request(self, batch: TensorDict, groups: Sequence[Group]) -> None:
        tensordict_utils.assign_non_tensor_stack(batch, "__rollout_n__", [group["sessions"] for group in groups])
        tensordict_utils.assign_non_tensor_stack(batch, switch.GROUP_COLUMN, list(groups))
        tensordict_utils.assign_non_tensor_stack(batch, "agent_name", [name_loop(group) for group in groups])
        workers = self._manager.agent_loop_workers
        first = self.requests[batch["uid"][0]].order % len(workers)
        with patches.TAKE_TURNS.during(self._manager, agent_loop_workers=[*workers[first:], *workers[:first]]):
            self._submit(batch)

    def _read_scores(self, uids: set[str], tags: dict[str, Any], has_scores: bool) -> dict[str, list[float]]:
        scores: dict[str, list[float]] = {uid: [] for uid in uids}
        if keys := [key for uid in uids for key in self.rollout_keys(uid) if key in tags]:
            rows = KVBatchMeta(keys=keys, tags=[tags[key] for key in keys], partition_id=TRAINING)
            values = stored_rows.read_scores(rows) if has_scores else [UNSCORED] * len(keys)
            for key, score in zip(keys, values, strict=True):
                scores[stored_rows.split_key(key)[0]].append(score)
        return scores
