"""Asks the V1 trainer's agent loops for rollouts and oracles, and says which group each stored row is in.

verl numbers the rows of a group from 0 under the group's uid. Under the asynchronous trainer, a group may outlive
several steps.
"""

import itertools
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import transfer_queue as tq
from tensordict import TensorDict
from transfer_queue import KVBatchMeta
from verl.utils import tensordict_utils

from orarl.data.samples import Sample
from orarl.integrations.verl_plugin import switch
from orarl.integrations.verl_plugin.rollout.replay import describe_group, name_loop
from orarl.integrations.verl_plugin.trainer import stored_rows
from orarl.integrations.verl_plugin.trainer.stage_host import Ended, VerlHost, collate
from orarl.models.passes.packing import TokenRow
from orarl.training.rows import Prompt, RowKind

_VALIDATION = "val"  # the partition
_POLL_SECONDS = 0.05
_FIELDS = ("prompts", "responses", "multi_modal_inputs", "response_mask", "rm_scores")


class _Request(NamedTuple):
    order: int  # A later request has a higher number.
    rollouts: int  # The session after these replays the oracle, if the request has one.


def as_batch(samples: Sequence[Sample], step: int) -> TensorDict:
    batch = tensordict_utils.get_tensordict(collate(samples))
    tensordict_utils.assign_non_tensor_data(batch, "global_steps", step)
    return batch


class V1Sampling:
    def __init__(self, submit: Callable[[TensorDict], object]) -> None:
        """`submit` is verl's method that hands a batch to the agent loops."""
        self._submit = submit
        self.prompts: dict[str, Prompt] = {}  # by uid, in the order of the data
        self._requests: dict[str, _Request] = {}
        self._orders = itertools.count()

    def begin(self, batch: TensorDict, prompts: Sequence[Prompt], rollouts: Sequence[int]) -> None:
        """Start each prompt's rollouts, and one more session for each oracle that has tokens."""
        for uid, prompt, count in zip(batch["uid"], prompts, rollouts, strict=True):
            self.add_group(uid, prompt, count)
        groups = [describe_group(p, count, stores_pixels=True) for p, count in zip(prompts, rollouts, strict=True)]
        tensordict_utils.assign_non_tensor_stack(batch, "__rollout_n__", [group["sessions"] for group in groups])
        tensordict_utils.assign_non_tensor_stack(batch, switch.GROUP_COLUMN, list(groups))
        tensordict_utils.assign_non_tensor_stack(batch, "agent_name", [name_loop(group) for group in groups])
        self._submit(batch)

    def add_group(self, uid: str, prompt: Prompt, rollouts: int) -> None:
        self.prompts[uid] = prompt
        self._requests[uid] = _Request(next(self._orders), rollouts)

    def keep_only(self, uids: Collection[str]) -> None:
        """Forget the groups that have trained or were dropped."""
        self._requests = {uid: request for uid, request in self._requests.items() if uid in uids}
        self.prompts = {uid: prompt for uid, prompt in self.prompts.items() if uid in uids}

    def group(self, key: str) -> str:
        return stored_rows.split_key(key)[0]

    def place(self, key: str) -> tuple[int, int]:
        """Return a stored row's group and session as numbers, which sort rows into the order of the data."""
        uid, session = stored_rows.split_key(key)
        return self._requests[uid].order, session

    def kind(self, key: str) -> RowKind:
        uid, session = stored_rows.split_key(key)
        return RowKind.ORACLE if session == self._requests[uid].rollouts else RowKind.SAMPLED

    def rollout_keys(self, uid: str) -> list[str]:
        """Return the keys that a group's rollouts have. A rollout that failed has no stored row."""
        return [f"{uid}_{session}_0" for session in range(self._requests[uid].rollouts)]

    def oracle_key(self, uid: str) -> str:
        return f"{uid}_{self._requests[uid].rollouts}_0"


class V1Host(VerlHost):
    """The first stage uses the partition of validation, so that no filter or replay buffer sees its rows."""

    def read_next_step(self) -> list[Sample]:
        return list(stored_rows.unbind(self._trainer._next_train_batch()))

    def _run_loops(self, samples: Sequence[Sample]) -> list[Ended | None]:
        batch = as_batch([{**sample, "__rollout_n__": 1} for sample in samples], self.step)
        tensordict_utils.assign_non_tensor_data(batch, "validate", True)
        uids = list(batch["uid"])
        tq.kv_batch_put(keys=uids, partition_id=_VALIDATION, tags=[{"status": "pending"} for _ in uids])
        self._trainer.agent_loop_manager.generate_sequences(batch)
        tags: dict[str, Any] = {}
        while not tags or any(tags[uid]["status"] not in ("finished", "failure") for uid in uids):
            time.sleep(_POLL_SECONDS)
            tags = tq.kv_list(_VALIDATION)[_VALIDATION]

        keys = sorted((key for key in tags if "_" in key), key=lambda key: int(key.rpartition("_")[2]))
        last_keys = {stored_rows.split_key(key)[0]: key for key in keys}  # A loop may return several rows.
        ended = dict(zip(last_keys, self._read_rows(list(last_keys.values()), tags), strict=True))
        tq.kv_clear(keys=[*uids, *keys], partition_id=_VALIDATION)
        return [ended.get(uid) for uid in uids]

    def _read_rows(self, keys: list[str], tags: dict[str, Any]) -> list[Ended]:
        if not keys:
            return []
        rows = KVBatchMeta(keys=keys, tags=[tags[key] for key in keys], partition_id=_VALIDATION)
        if not self._trainer.get_reward_handles():  # The reward model shares the sampler's GPUs.
            self.sleep()
            self._trainer._compute_reward_colocate(rows)
        stored = stored_rows.read(rows, *_FIELDS)
        media = tensordict_utils.get(stored, "multi_modal_inputs")
        ended = []
        for number, inputs in enumerate(media):
            positions = (
                stored_rows.read(stored_rows.take(rows, [number]), "position_ids")[0]["position_ids"]
                if inputs
                else None
            )
            tokens = TokenRow(
                stored["prompts"][number], stored["responses"][number], positions, dict(inputs or {}) or None
            )
            ended.append(Ended(tokens, stored["response_mask"][number], stored["rm_scores"][number].sum().item()))
        return ended
