"""Keeps one copy of a group's pixels for all its rows.

RayPPOTrainer's rows hold the same tensors, which pickling keeps. TransferQueue would copy them for each of V1's rows,
so they are stored once, and each row holds their key until it reaches a training worker.
"""

import functools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
import transfer_queue as tq
from tensordict import TensorDict
from verl.utils import tensordict_utils

_PARTITION = "orarl_pixels"
_KEY = "orarl_pixels_key"

Inputs = dict[str, Any]  # a row's `multi_modal_inputs`


def split(inputs: Mapping[str, Any]) -> tuple[Inputs, Inputs]:
    """Return the pixels among the inputs, and the other inputs."""
    pixels = {name: value for name, value in inputs.items() if name.startswith("pixel_values")}
    return pixels, {name: value for name, value in inputs.items() if name not in pixels}


def as_row_inputs(processed: Mapping[str, Any]) -> Inputs:
    """Return what verl would get by running the processor again for a row. It never reads the token types' values."""
    inputs = {name: torch.as_tensor(value) for name, value in processed.items() if name != "attention_mask"}
    if (grids := inputs.get("image_grid_thw")) is not None:
        inputs["images_seqlens"] = grids[:, 1:].prod(1).repeat_interleave(grids[:, 0])
    return inputs


async def store(uid: str, inputs: Inputs) -> Inputs:
    """Store the pixels, and return `inputs` with a key in their place."""
    pixels, rest = split(inputs)
    if not pixels:
        return inputs
    fields = tensordict_utils.list_of_dict_to_tensordict([{"pixels": pixels}])
    await tq.async_kv_batch_put(keys=[uid], partition_id=_PARTITION, fields=fields)
    return rest | {_KEY: uid}


def restore(data: TensorDict) -> TensorDict:
    restore_inputs(tensordict_utils.get(data, "multi_modal_inputs") or ())
    return data


def restore_inputs(rows: Iterable[Inputs | None]) -> None:
    """Give the rows their stored pixels, in place."""

    @functools.cache
    def fetch(uid: str) -> Inputs:
        return tensordict_utils.get(tq.kv_batch_get(keys=[uid], partition_id=_PARTITION), "pixels")[0]

    for inputs in rows:
        if inputs and _KEY in inputs:
            inputs.update(fetch(inputs.pop(_KEY)))


def keep_only(uids: Collection[str]) -> None:
    """Clear the pixels of all requests but these."""
    if keys := [uid for uid in tq.kv_list(_PARTITION).get(_PARTITION, ()) if uid not in uids]:
        tq.kv_clear(keys=keys, partition_id=_PARTITION)
