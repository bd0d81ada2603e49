"""The outputs of verl's FSDP engine, from the logits of the response positions alone."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.utils import tensordict_utils, torch_functional

from orarl.integrations.passes.response_head import Reader, ResponseHead
from orarl.integrations.verl_plugin.fast_inputs import find_places
from orarl.integrations.verl_plugin.logits_loss import HANDS_OVER, Outputs, spread_over_rows
from orarl.integrations.verl_plugin.token_rows import response_tokens
from orarl.losses.softmax import token_log_probs

_LOWEST_TEMPERATURE = 1e-8  # verl's


class ResponseOutputs:
    """Make this before the engine builds its model, and after any `SharedPrompts`."""

    def __init__(self, engine: Any, selects: bool, trains_entropy: bool) -> None:
        """Without `selects`, the model makes logits at every position, as under verl. Fused kernels need it."""
        self._selects, self._trains_entropy = selects, trains_entropy
        self._is_fused = engine.model_config.use_fused_kernels
        self._shard, engine._build_fsdp_module = engine._build_fsdp_module, self._attach_and_shard
        self._step, engine.forward_step = engine.forward_step, self._forward_step
        self._inputs, engine.prepare_model_inputs = engine.prepare_model_inputs, self._prepare_inputs
        engine.prepare_model_outputs = self._prepare_outputs

    def _attach_and_shard(self, model: Any) -> Any:
        if not self._is_fused:
            self._head = ResponseHead(model, self._selects)
        else:  # verl's kernels read the last layer's weights, and never call it
            model.get_decoder().norm.register_forward_pre_hook(self._select)
        return self._shard(model)

    def _select(self, _: Any, inputs: tuple[Tensor]) -> Tensor:
        return inputs[0].flatten(end_dim=-2)[self._places][None]

    def _forward_step(self, micro_batch: TensorDict, loss_function: Any, forward_only: bool) -> Any:
        self._loss = loss_function
        try:
            return self._step(micro_batch, loss_function, forward_only)
        finally:
            del self._loss  # it may hold the teacher's last layer

    def _prepare_inputs(self, micro_batch: TensorDict) -> tuple[dict[str, Any], dict[str, Any]]:
        inputs, output_args = self._inputs(micro_batch=micro_batch)
        self._places, tokens = find_places(micro_batch, output_args), response_tokens(micro_batch)
        if not self._is_fused:
            self._head.ask(self._places, self._reader(micro_batch, tokens))
            return inputs, output_args
        options = {"temperature": micro_batch["temperature"], "return_dict": True}
        return inputs | options | {"shift_labels": tokens[None]}, output_args

    def _reader(self, data: TensorDict, tokens: Tensor) -> Reader:
        temperature, trains_entropy = max(data["temperature"], _LOWEST_TEMPERATURE), self._trains_entropy
        wants_entropy, wants_squares, hands_over = (
            tensordict_utils.get(data, option)
            for option in ("calculate_entropy", "calculate_sum_pi_squared", HANDS_OVER)
        )
        read_more = self._loss.reader(data) if hands_over else None

        def read(logits: Tensor, part: slice) -> Outputs:
            logits = logits if temperature == 1 else logits / logits.new_tensor(temperature)
            log_probs, entropy = token_log_probs(logits[None], tokens[None, part])
            values = {"log_probs": log_probs[0]}
            if wants_entropy:
                needs_gradient = trains_entropy and logits.requires_grad
                values["entropy"] = torch_functional.entropy_from_logits(logits) if needs_gradient else entropy[0]
            if wants_squares:
                values["sum_pi_squared"] = torch_functional.calculate_sum_pi_squared_from_logits(logits)
            return values | (read_more(logits, part) if read_more else {})

        return read

    def _prepare_outputs(self, output: Any, micro_batch: TensorDict, **_: Any) -> Outputs:
        if self._is_fused:
            names = (
                ["log_probs", "entropy"] if tensordict_utils.get(micro_batch, "calculate_entropy") else ["log_probs"]
            )
            values = {name: getattr(output, name)[0] for name in names}
        else:
            values = self._head.answer(output.logits)
        bounds = micro_batch["input_ids"].offsets()
        columns = spread_over_rows(values, micro_batch).items()
        return {name: torch.nested.nested_tensor_from_jagged(column, bounds) for name, column in columns}
