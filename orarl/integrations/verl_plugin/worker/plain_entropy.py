"""The entropy that a skipped old pass would have logged, on verl's own path and without a gradient.

verl's `calculate_entropy` would keep copies of the logits for a backward pass that never comes, and would stop their
gradient from overwriting them.
"""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.utils import tensordict_utils

from orarl.integrations.verl_plugin.worker.token_rows import read_temperature
from orarl.losses.softmax import token_entropy

DESCRIBES_ENTROPY = "orarl_describes_entropy"  # an option of a batch


class PlainEntropy:
    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._stock, engine.prepare_model_outputs = engine.prepare_model_outputs, self._prepare_outputs

    def _prepare_outputs(
        self, output: Any, output_args: dict[str, Any], micro_batch: TensorDict, logits_processor_func: Any
    ) -> dict[str, Tensor]:
        extra, get = {}, tensordict_utils.get
        if get(micro_batch, DESCRIBES_ENTROPY) and not get(micro_batch, "calculate_entropy"):
            extra["entropy"] = self._entropy(output, output_args, micro_batch)  # before verl copies the logits
        return extra | self._stock(output, output_args, micro_batch, logits_processor_func)

    @torch.no_grad()
    def _entropy(self, output: Any, output_args: dict[str, Any], micro_batch: TensorDict) -> Tensor:
        if micro_batch["use_fused_kernels"]:  # they compute it in any case
            rows = output.entropy.detach()
        else:
            logits = output.logits
            rows = token_entropy(logits.flatten(end_dim=-2), read_temperature(micro_batch)).view(logits.shape[:-1])
        bounds = micro_batch["input_ids"].offsets()
        if micro_batch["use_remove_padding"]:
            values = self._engine._gather_and_unpad_packed(rows.flatten(), output_args["pad_size"])
        else:
            values = rows[torch.arange(rows.shape[1], device=rows.device) < bounds.diff()[:, None]]
        return torch.nested.nested_tensor_from_jagged(values, bounds)
