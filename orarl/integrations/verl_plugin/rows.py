"""Reading and writing the V1 trainer's rows, which live in TransferQueue under keys `{uid}_{session}_{output}`."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
import transfer_queue as tq
from tensordict import NonTensorData, TensorDict
from transfer_queue import KVBatchMeta


def split_key(key: str) -> tuple[str, int]:
    """A row's prompt uid and session number."""
    uid, session, _ = key.rsplit("_", 2)
    return uid, int(session)


def unbind(prompts: TensorDict) -> list[dict[str, Any]]:
    """A batch of prompts as one plain dictionary each."""
    return [
        {name: column.data if isinstance(column, NonTensorData) else column for name, column in prompt.items()}
        for prompt in prompts.unbind(0)
    ]


def without(batch: KVBatchMeta, keys: Collection[str]) -> KVBatchMeta:
    excluded = set(keys)
    return batch.select_keys([key for key in batch.keys if key not in excluded])


def read(batch: KVBatchMeta, *fields: str) -> TensorDict:
    return tq.kv_batch_get(keys=batch.keys, partition_id=batch.partition_id, select_fields=list(fields))


def write_per_token(batch: KVBatchMeta, value_of: Mapping[str, float], *fields: str) -> KVBatchMeta:
    """Give each row's response tokens its value in all of `fields`. A row without one is padding, and gets 0."""
    masks = read(batch, "response_mask")["response_mask"].unbind()
    rows = [mask.float() * value_of.get(key, 0.0) for key, mask in zip(batch.keys, masks, strict=True)]
    values = torch.nested.as_nested_tensor(rows, layout=torch.jagged)
    columns = TensorDict(dict.fromkeys(fields, values), batch_size=len(rows))
    return tq.kv_batch_put(keys=batch.keys, partition_id=batch.partition_id, fields=columns)


def clear(batch: KVBatchMeta) -> None:
    if len(batch):
        tq.kv_clear(keys=batch.keys, partition_id=batch.partition_id)
