"""Rows of tokens inside a worker: out of verl's batches, and into batches for passes of our own."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import Tensor
from verl.utils import tensordict_utils
from verl.utils.device import get_device_id

from orarl.models.passes.packing import TokenRow

# A column that follows rows into their micro-batches: each one's number on its rank.
ROW, FILLER = "orarl_row", -1
LOWEST_TEMPERATURE = 1e-8  # verl's


def read_temperature(data: TensorDict) -> float:
    return float(max(data["temperature"], LOWEST_TEMPERATURE))


def response_lengths(data: TensorDict) -> Tensor:
    """RayPPOTrainer pads prompts and responses, and V1 does not."""
    if data["responses"].is_nested:
        return data["responses"].offsets().diff()
    return data["attention_mask"][:, data["prompts"].shape[1] :].sum(1)


def read_rows(data: TensorDict) -> list[TokenRow]:
    media = tensordict_utils.get(data, "multi_modal_inputs") or [None] * len(data)
    columns = data["input_ids"].unbind(), response_lengths(data).tolist(), data["position_ids"].unbind(), media
    return [
        TokenRow(tokens[: len(tokens) - length], tokens[len(tokens) - length :], positions, inputs or None)
        for tokens, length, positions, inputs in zip(*columns, strict=True)
    ]


def response_places(data: TensorDict) -> list[Tensor]:
    """For each row, the positions that predict its response, in the rows' tokens laid end to end."""
    ends = data["input_ids"].offsets()[1:]
    spans = zip(ends.tolist(), response_lengths(data).tolist(), strict=True)
    return [torch.arange(end - length - 1, end - 1, device=ends.device) for end, length in spans]


def response_tokens(data: TensorDict) -> Tensor:
    return data["input_ids"].values()[torch.cat(response_places(data)) + 1]


def make_batch(
    rows: Sequence[TokenRow], engine: Any, *, trains: bool, temperature: float = 1.0, spare: Sequence[TokenRow] = ()
) -> TensorDict:
    """A batch for `engine`, in the micro-batches of its updates or of its log-prob passes. All ranks must call this.

    Sharded weights make every rank run as many micro-batches, so `FILLER` rows even out their numbers. They copy a
    row, or a `spare` one on a rank that has none, so that they pass through a vision tower where the others do.
    """
    settings = engine.engine_config
    size = settings.micro_batch_size_per_gpu if trains else settings.infer_micro_batch_size_per_gpu
    budget = settings.max_token_len_per_gpu if trains else settings.infer_max_token_len_per_gpu
    filler = min(rows or spare, key=lambda row: len(row.tokens), default=TokenRow(torch.tensor([0]), torch.tensor([0])))
    longest = max(len(row.tokens) for row in (*rows, filler))
    most = torch.tensor([max(len(rows), 1), longest], device=get_device_id())
    dist.all_reduce(most, dist.ReduceOp.MAX, engine.get_data_parallel_group())
    count, longest = most.tolist()
    size = 1 if settings.use_dynamic_bsz else min(size, count)
    fillers = size * math.ceil(count / size) - len(rows)
    numbers = [*range(len(rows)), *[FILLER] * fillers]
    sizes = {"use_dynamic_bsz": settings.use_dynamic_bsz, "micro_batch_size_per_gpu": size}
    sizes["max_token_len_per_gpu"] = max(budget or 0, longest)
    return _as_batch([*rows, *[filler] * fillers], numbers, engine, temperature, sizes)


def make_trial_batch(rows: Sequence[TokenRow], engine: Any, together: bool) -> TensorDict:
    """Of a few rows that every rank has: all in one micro-batch, or each in its own.

    The temperature is 1, because a lower one would magnify rounding errors.
    """
    sizes = {"use_dynamic_bsz": False, "micro_batch_size_per_gpu": len(rows) if together else 1}
    return _as_batch(rows, list(range(len(rows))), engine, 1.0, sizes)


def _as_batch(
    rows: Sequence[TokenRow], numbers: list[int], engine: Any, temperature: float, sizes: dict[str, Any]
) -> TensorDict:
    text_config = engine.model_config.hf_config.get_text_config()
    rope = getattr(text_config, "rope_parameters", None) or getattr(text_config, "rope_scaling", None) or {}
    columns = {
        "prompts": [row.prompt for row in rows],
        "responses": [row.response for row in rows],
        "loss_mask": [torch.ones_like(row.response) for row in rows],
        "input_ids": [row.tokens for row in rows],
        "position_ids": [_positions(row, has_axes="mrope_section" in rope) for row in rows],
    }
    nested = {name: tensordict_utils.nested_tensor_from_tensor_list(values) for name, values in columns.items()}
    return tensordict_utils.get_tensordict(
        {**nested, ROW: torch.tensor(numbers), "multi_modal_inputs": [row.media or {} for row in rows]},
        {
            "temperature": temperature,
            "use_remove_padding": engine.engine_config.use_remove_padding,
            "use_fused_kernels": engine.engine_config.use_fused_kernels,
            **sizes,
        },
    )


def _positions(row: TokenRow, has_axes: bool) -> Tensor:
    if row.media and row.positions is not None:
        return row.positions
    plain = torch.arange(len(row.prompt) + len(row.response))
    return plain.repeat(4, 1) if has_axes else plain  # verl's axes: text, time, height and width
