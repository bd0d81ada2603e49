"""Reads rows of tokens out of verl's batches and writes them in, and names the keys that we add to those batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.utils import tensordict_utils
from verl.utils.device import get_device_id

from orarl.integrations.verl_plugin.switch import LOWEST_TEMPERATURE
from orarl.models.passes.packing import TokenRow
from orarl.training.runner import even_out, position_ids

ROW = "orarl_row"  # a column that numbers a batch's rows, so that they can be recognised in its micro-batches
# The tokens that `token-mean` divides by. V1 counts those that rollout correction rejects; this column makes
# RayPPOTrainer do the same.
COUNTED_TOKENS = "orarl_counted_tokens"
SKIPPED_PASS = "orarl_skipped_pass"
ONE_ROW_AT_A_TIME = "orarl_one_row_at_a_time"  # A batch with this option gets a micro-batch for each row.
DESCRIBES_ENTROPY = "orarl_describes_entropy"  # A batch with this option gets the entropy among its outputs.
# verl files every metric of an update under `actor/`. The trainers remove that prefix from names that start like this.
OWN_METRICS = ("opd/", "anchor/", "offline/", "teacher/", "guards/", "speed/")
WHOLE_NAME = "="  # marks one of verl's own metric names, which must not get the prefix either
SAMPLER_METRICS = ("actor/entropy", "training/rollout_", "rollout_corr/")  # the old pass's metrics start like this


def find_device() -> torch.device:
    return torch.empty(0, device=get_device_id()).device


def copy_columns(data: TensorDict) -> TensorDict:
    """Return a batch whose columns can be replaced. `clone(recurse=False)` would copy every cell that is no tensor."""
    return data.select(*data.keys())


def read_temperature(data: TensorDict) -> float:
    return float(max(data["temperature"], LOWEST_TEMPERATURE))


def response_lengths(data: TensorDict) -> Tensor:
    """Return each response's length. RayPPOTrainer pads prompts and responses, and V1 does not."""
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
    """Return for each row the positions that predict its response, in the rows' tokens laid end to end."""
    ends = data["input_ids"].offsets()[1:]
    spans = zip(ends.tolist(), response_lengths(data).tolist(), strict=True)
    return [torch.arange(end - length - 1, end - 1, device=ends.device) for end, length in spans]


def response_tokens(data: TensorDict) -> Tensor:
    return data["input_ids"].values()[torch.cat(response_places(data)) + 1]


def make_batch(
    rows: Sequence[TokenRow], engine: Any, *, trains: bool, temperature: float = 1.0, spare: Sequence[TokenRow] = ()
) -> TensorDict:
    """Make a batch with the micro-batches of the engine's updates or of its log-prob passes. See `even_out`."""
    settings = engine.engine_config
    size = settings.micro_batch_size_per_gpu if trains else settings.infer_micro_batch_size_per_gpu
    budget = settings.max_token_len_per_gpu if trains else settings.infer_max_token_len_per_gpu
    if settings.use_dynamic_bsz:
        size = 1
    even = even_out(rows, spare, size, engine.get_data_parallel_group(), find_device())
    sizes = {"use_dynamic_bsz": settings.use_dynamic_bsz, "micro_batch_size_per_gpu": even.micro_batch_size}
    sizes["max_token_len_per_gpu"] = max(budget or 0, even.longest)
    return _as_batch(even.rows, engine, temperature, sizes)


def make_trial_batch(rows: Sequence[TokenRow], engine: Any, together: bool, temperature: float = 1.0) -> TensorDict:
    """Make a batch of a few rows that every rank has, with all of them in one micro-batch or each in its own."""
    sizes = {"use_dynamic_bsz": False, "micro_batch_size_per_gpu": len(rows) if together else 1}
    return _as_batch(rows, engine, temperature, sizes)


def _as_batch(rows: Sequence[TokenRow], engine: Any, temperature: float, sizes: dict[str, Any]) -> TensorDict:
    columns = {
        "prompts": [row.prompt for row in rows],
        "responses": [row.response for row in rows],
        "loss_mask": [torch.ones_like(row.response) for row in rows],
        "input_ids": [row.tokens for row in rows],
        "position_ids": [position_ids(row, engine.model_config.hf_config) for row in rows],
    }
    nested = {name: tensordict_utils.nested_tensor_from_tensor_list(values) for name, values in columns.items()}
    return tensordict_utils.get_tensordict(
        {**nested, ROW: torch.arange(len(rows)), "multi_modal_inputs": [row.media or {} for row in rows]},
        {
            "temperature": temperature,
            "use_remove_padding": engine.engine_config.use_remove_padding,
            "use_fused_kernels": engine.engine_config.use_fused_kernels,
            **sizes,
        },
    )


@dataclass(frozen=True)
class SkippedPass:
    """Tells the worker that there was no old pass, so the update must do what verl would have done with one."""

    rollout_correction: dict[str, Any] | None  # verl's settings
