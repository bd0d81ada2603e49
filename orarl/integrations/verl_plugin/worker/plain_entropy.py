"""The entropy that a skipped old pass would have logged, on verl's own path and without a gradient."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.utils import tensordict_utils

from orarl.integrations.verl_plugin.worker import patches
from orarl.integrations.verl_plugin.worker.token_rows import read_temperature
from orarl.losses.softmax import token_entropy

DESCRIBES_ENTROPY = "orarl_describes_entropy"  # A batch with this option gets the entropy among its outputs.


def add_plain_entropy(engine: Any) -> None:
    def prepare_outputs(
        stock: Callable[..., Any], output: Any, output_args: dict[str, Any], micro_batch: TensorDict, **others: Any
    ) -> dict[str, Tensor]:
        extra = {}
        verl_computes_it = tensordict_utils.get(micro_batch, "calculate_entropy")
        if tensordict_utils.get(micro_batch, DESCRIBES_ENTROPY) and not verl_computes_it:
            extra["entropy"] = _entropy(engine, output, output_args, micro_batch)  # before verl copies the logits
        return extra | stock(output=output, output_args=output_args, micro_batch=micro_batch, **others)

    patches.PLAIN_ENTROPY.wrap(engine, prepare_model_outputs=prepare_outputs)


@torch.no_grad()
def _entropy(engine: Any, output: Any, output_args: dict[str, Any], micro_batch: TensorDict) -> Tensor:
    if micro_batch["use_fused_kernels"]:  # They compute it in any case.
        rows = output.entropy.detach()
    else:
        logits = output.logits
        rows = token_entropy(logits.flatten(end_dim=-2), read_temperature(micro_batch)).view(logits.shape[:-1])
    bounds = micro_batch["input_ids"].offsets()
    if micro_batch["use_remove_padding"]:
        values = engine._gather_and_unpad_packed(rows.flatten(), output_args["pad_size"])
    else:
        values = rows[torch.arange(rows.shape[1], device=rows.device) < bounds.diff()[:, None]]
    return torch.nested.nested_tensor_from_jagged(values, bounds)
