"""The outputs of verl's FSDP engine, from the logits of the response positions alone."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.utils import tensordict_utils, torch_functional

from orarl.integrations.verl_plugin.worker import patches
from orarl.integrations.verl_plugin.worker.fast_inputs import find_places
from orarl.integrations.verl_plugin.worker.logits_loss import HANDS_OVER, Outputs, spread_over_rows
from orarl.integrations.verl_plugin.worker.plain_entropy import DESCRIBES_ENTROPY
from orarl.integrations.verl_plugin.worker.token_rows import read_temperature, response_tokens
from orarl.losses.softmax import token_log_probs
from orarl.models.passes.response_head import Reader, ResponseHead


class ResponseOutputs:
    """Make this before the engine builds its model, and after any `SharedPrompts`."""

    is_on = in_chunks = True  # Change these only between passes.

    def __init__(self, engine: Any, trains_entropy: bool) -> None:
        self._trains_entropy = trains_entropy
        self._is_fused = engine.model_config.use_fused_kernels
        patches.RESPONSE_OUTPUTS.wrap(engine, _build_fsdp_module=self._shard, forward_backward_batch=self._run)
        patches.RESPONSE_OUTPUTS.wrap(engine, prepare_model_inputs=self._inputs, prepare_model_outputs=self._outputs)

    def _shard(self, stock: Callable[..., Any], model: Any) -> Any:
        if self._is_fused:
            patches.RESPONSE_STATES.before_forward(model.get_decoder().norm, self._select)
        else:
            self._head = ResponseHead(model)
        return stock(model)

    def _select(self, _: Any, inputs: tuple[Tensor]) -> Tensor | None:
        return inputs[0].flatten(end_dim=-2)[self._places][None] if self.is_on else None

    def _run(self, stock: Callable[..., Any], data: TensorDict, loss_function: Any, forward_only: bool = False) -> Any:
        self._loss = loss_function
        try:
            return stock(data, loss_function, forward_only=forward_only)
        finally:  # The loss function and the head's reader may both hold the teacher's last layer.
            del self._loss
            if not self._is_fused:
                self._head.forget()

    def _inputs(self, stock: Callable[..., Any], micro_batch: TensorDict) -> tuple[dict[str, Any], dict[str, Any]]:
        inputs, output_args = stock(micro_batch=micro_batch)
        if not self.is_on:
            return inputs, output_args
        self._places = find_places(micro_batch, output_args)
        tokens = response_tokens(micro_batch)
        if not self._is_fused:
            self._head.ask(self._places, self._reader(micro_batch, tokens), self.in_chunks)
            return inputs, output_args
        options = {"temperature": micro_batch["temperature"], "return_dict": True, "shift_labels": tokens[None]}
        return inputs | options, output_args

    def _reader(self, data: TensorDict, tokens: Tensor) -> Reader:
        temperature = read_temperature(data)
        wants_entropy = _wants_entropy(data)
        wants_squares = tensordict_utils.get(data, "calculate_sum_pi_squared")
        read_more = self._loss.reader(data) if tensordict_utils.get(data, HANDS_OVER) else None
        is_only_reader = not (wants_squares or read_more)

        def read(logits: Tensor, part: slice) -> Outputs:
            logits = logits if temperature == 1 else logits / logits.new_tensor(temperature)
            log_probs, entropy = token_log_probs(logits[None], tokens[None, part], overwrites=is_only_reader)
            values = {"log_probs": log_probs[0]}
            if wants_entropy:
                values["entropy"] = entropy[0] if self._trains_entropy else entropy[0].detach()
            if wants_squares:
                values["sum_pi_squared"] = torch_functional.calculate_sum_pi_squared_from_logits(logits)
            return values | (read_more(logits, part) if read_more else {})

        return read

    def _outputs(self, stock: Callable[..., Any], output: Any, micro_batch: TensorDict, **others: Any) -> Outputs:
        if not self.is_on:
            return stock(output=output, micro_batch=micro_batch, **others)
        if self._is_fused:
            names = ["log_probs", "entropy"] if _wants_entropy(micro_batch) else ["log_probs"]
            values = {name: getattr(output, name).flatten() for name in names}  # Their shape varies by back end.
        else:
            values = self._head.answer(output.logits)
        bounds = micro_batch["input_ids"].offsets()
        columns = spread_over_rows(values, micro_batch).items()
        return {name: torch.nested.nested_tensor_from_jagged(column, bounds) for name, column in columns}


def _wants_entropy(data: TensorDict) -> bool:
    return any(tensordict_utils.get(data, option) for option in ("calculate_entropy", DESCRIBES_ENTROPY))
