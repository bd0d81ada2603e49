"""Asks the V1 trainer's agent loops for rollouts and oracles, and reads and writes the rows that they store.

The rows live in TransferQueue under keys `{uid}_{session}_{output}`, where a group's sessions count from 0.
"""

import itertools
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import transfer_queue as tq
from tensordict import NonTensorData, TensorDict
from transfer_queue import KVBatchMeta
from verl.utils import tensordict_utils
from verl.utils.tensordict_utils import list_of_dict_to_tensordict

from orarl.integrations.verl_plugin import switch
from orarl.integrations.verl_plugin.rollout.loops import describe_group, name_loop
from orarl.integrations.verl_plugin.trainer.stage_host import Ended, VerlHost, collate
from orarl.models.passes.packing import TokenRow
from orarl.samples.sample import Sample
from orarl.training.rows import Prompt, RowKind

TRAINING, _VALIDATION = "train", "val"  # the partitions
_POLL_SECONDS = 0.05
_FIELDS = ("prompts", "responses", "multi_modal_inputs", "response_mask", "rm_scores")


def list_requests() -> list[str]:
    """Return the uids of the prompts that verl is sampling, or that wait for a step. The oldest come first."""
    tags = (tq.kv_list(TRAINING) or {}).get(TRAINING, {})
    return sorted((uid for uid in tags if tags[uid].get("is_prompt")), key=lambda uid: tags[uid]["global_steps"])


def _split_key(key: str) -> tuple[str, int]:
    """Return the uid of a row's prompt, and the number of the row's session."""
    uid, session, _ = key.rsplit("_", 2)
    return uid, int(session)


def unbind(prompts: TensorDict) -> list[dict[str, Any]]:
    """Return a plain dictionary for each prompt of a batch."""
    return [
        {name: column.data if isinstance(column, NonTensorData) else column for name, column in prompt.items()}
        for prompt in prompts.unbind(0)
    ]


def take(batch: KVBatchMeta, numbers: Iterable[int]) -> KVBatchMeta:
    """The batch's own `select_keys` goes through all of its rows, however few are taken."""
    chosen = list(numbers)
    keys, tags = [batch.keys[number] for number in chosen], [batch.tags[number] for number in chosen]
    return KVBatchMeta(keys, tags, batch.partition_id, batch.fields, batch.extra_info)


def read(batch: KVBatchMeta, *fields: str) -> TensorDict:
    return tq.kv_batch_get(keys=batch.keys, partition_id=batch.partition_id, select_fields=list(fields))


def read_scores(batch: KVBatchMeta) -> list[float]:
    return [row.sum().item() for row in read(batch, "rm_scores")["rm_scores"]]


def read_reward_extra(batch: KVBatchMeta, name: str) -> list[float]:
    """Return one of the further values that the reward function gave each row, or NaN where it gave none."""
    fields = (getattr(row, "data", row) for row in read(batch, "extra_fields")["extra_fields"])
    return [float(row.get("reward_extra_info", {}).get(name, "nan")) for row in fields]


def read_whole(batch: KVBatchMeta, number: int) -> dict[str, Any]:
    """Return every field of one row."""
    stored = tq.kv_batch_get(keys=[batch.keys[number]], partition_id=batch.partition_id)[0]
    return {name: stored[name] for name in stored.keys()}  # noqa: SIM118 (a TensorDict iterates over rows)


def write_per_token(batch: KVBatchMeta, values: Iterable[float], *fields: str) -> None:
    """Give each row's response tokens its value in all of `fields`."""
    masks = read(batch, "response_mask")["response_mask"].unbind()
    rows = [mask.float() * float(value) for value, mask in zip(values, masks, strict=True)]
    column = torch.nested.as_nested_tensor(rows, layout=torch.jagged)
    columns = TensorDict(dict.fromkeys(fields, column), batch_size=len(rows))
    tq.kv_batch_put(keys=batch.keys, partition_id=batch.partition_id, fields=columns)


def copy_as_padding(batch: KVBatchMeta, numbers: Sequence[int]) -> KVBatchMeta:
    """Store a copy of each of these rows, with no token that counts."""
    uid, partition = f"pad{uuid.uuid4().hex}", batch.partition_id
    keys = [f"{uid}_{place}_0" for place in range(len(numbers))]
    tags = [{**batch.tags[number], "is_padding": True} for number in numbers]
    padding = KVBatchMeta(keys=keys, tags=tags, partition_id=partition)
    for number in set(numbers):  # one at a time, because oracles and rollouts have different fields
        row = read_whole(batch, number)
        nothing = torch.zeros_like(row["response_mask"])
        row |= {"uid": uid, "response_mask": nothing, "loss_mask": nothing}
        copies = take(padding, [place for place, source in enumerate(numbers) if source == number])
        fields = list_of_dict_to_tensordict([row] * len(copies))
        tq.kv_batch_put(keys=copies.keys, partition_id=partition, fields=fields, tags=copies.tags)
    return padding


def clear(batch: KVBatchMeta) -> None:
    if len(batch):
        tq.kv_clear(keys=batch.keys, partition_id=batch.partition_id)


class _Request(NamedTuple):
    order: int  # A later request has a higher number.
    rollouts: int  # The session after these replays the oracle, if the request has one.


def as_batch(samples: Sequence[Sample], step: int) -> TensorDict:
    batch = tensordict_utils.get_tensordict(collate(samples))
    tensordict_utils.assign_non_tensor_data(batch, "global_steps", step)
    return batch


class V1Sampling:
    """Says which group each stored row is in. Under the asynchronous trainer, a group may outlive several steps."""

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
        return _split_key(key)[0]

    def place(self, key: str) -> tuple[int, int]:
        """Return a stored row's group and session as numbers, which sort rows into the order of the data."""
        uid, session = _split_key(key)
        return self._requests[uid].order, session

    def kind(self, key: str) -> RowKind:
        uid, session = _split_key(key)
        return RowKind.ORACLE if session == self._requests[uid].rollouts else RowKind.SAMPLED

    def rollout_keys(self, uid: str) -> list[str]:
        """Return the keys that a group's rollouts have. A rollout that failed has no stored row."""
        return [f"{uid}_{session}_0" for session in range(self._requests[uid].rollouts)]

    def oracle_key(self, uid: str) -> str:
        return f"{uid}_{self._requests[uid].rollouts}_0"


class V1Host(VerlHost):
    """The first stage uses the partition of validation, so that no filter or replay buffer sees its rows."""

    def read_next_step(self) -> list[Sample]:
        return list(unbind(self._trainer._next_train_batch()))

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
        last_keys = {_split_key(key)[0]: key for key in keys}  # A loop may return several rows.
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
        stored = read(rows, *_FIELDS)
        media = tensordict_utils.get(stored, "multi_modal_inputs")
        ended = []
        for number, inputs in enumerate(media):
            positions = read(take(rows, [number]), "position_ids")[0]["position_ids"] if inputs else None
            tokens = TokenRow(
                stored["prompts"][number], stored["responses"][number], positions, dict(inputs or {}) or None
            )
            ended.append(Ended(tokens, stored["response_mask"][number], stored["rm_scores"][number].sum().item()))
        return ended
