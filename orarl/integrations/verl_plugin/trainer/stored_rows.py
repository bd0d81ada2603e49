"""Reads and writes the V1 trainer's rows, which live in TransferQueue under keys `{uid}_{session}_{output}`."""

import uuid
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import transfer_queue as tq
from tensordict import NonTensorData, TensorDict
from transfer_queue import KVBatchMeta
from verl.utils.tensordict_utils import list_of_dict_to_tensordict

TRAINING = "train"  # the partition


def list_requests() -> list[str]:
    """Return the uids of the prompts that verl is sampling, or that wait for a step. The oldest come first."""
    tags = (tq.kv_list(TRAINING) or {}).get(TRAINING, {})
    return sorted((uid for uid in tags if tags[uid].get("is_prompt")), key=lambda uid: tags[uid]["global_steps"])


def split_key(key: str) -> tuple[str, int]:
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


def join(first: KVBatchMeta, second: KVBatchMeta) -> KVBatchMeta:
    return KVBatchMeta(keys=first.keys + second.keys, tags=first.tags + second.tags, partition_id=first.partition_id)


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
