"""Runs our losses through EasyR1's own forward pass and its own loss, neither of which has a hook for them."""

import contextlib
import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from verl.protocol import DataProto
from verl.workers.actor.dp_actor import DataParallelPPOActor

from orarl.integrations.easyr1 import patches
from orarl.integrations.easyr1.padded_rows import ROW, Inputs, response_mask, response_places
from orarl.integrations.easyr1.shared_prompts import SharedPasses
from orarl.losses.softmax import token_log_probs
from orarl.training.rows import Row
from orarl.training.runner import Loss, Values


class _KeepingRowNumbers(DataProto):
    def select(self, batch_keys: list[str], *args: Any, **kwargs: Any) -> DataProto:
        return super().select([*batch_keys, ROW], *args, **kwargs)


class _Forward(NamedTuple):
    rows: list[Row]
    values: Values
    detached: Tensor  # the padded log-probs that EasyR1's loss gets
    mask: Tensor


class Passes(DataParallelPPOActor):
    """A second view of the actor's model, with a config of its own. It computes gradients, and never steps."""

    def __init__(self, config: Any, module: Any, shared: SharedPasses | None) -> None:
        super().__init__(copy.copy(config), module)
        self._sizes, self._shared = config, shared  # The driver changes the sizes in the actor's own config.

    def forward(self, inputs: Inputs, temperature: float, rows: Sequence[Row], loss: Loss) -> Values:
        """Return a micro-batch's log-probs, and whatever `loss` reads from its logits."""
        values, mask, stock = {}, response_mask(inputs), self.log_probs_from_logits
        if self._shared is not None and self._shared.attention.is_on:
            logits, tokens = self._shared.logits(inputs, temperature), inputs["responses"][mask]
            read = loss.reader(rows)(logits, slice(None)) if loss.reads_logits else {}
            return read | {"log_probs": token_log_probs(logits[None], tokens[None], overwrites=not read)[0][0]}

        def read_logits(logits: Tensor, labels: Tensor) -> Tensor:
            if loss.reads_logits:  # without packing, EasyR1 has already cut the logits to the responses' width
                chosen = logits[response_places(inputs, True)] if self.config.padding_free else logits[mask]
                values.update(loss.reader(rows)(chosen, slice(None)))
            return stock(logits, labels)

        with patches.READ_LOGITS.during(self, log_probs_from_logits=read_logits):
            values["log_probs"] = super()._forward_micro_batch(inputs, temperature)[mask]
        return values

    def run_update(
        self, data: DataProto, rows: Sequence[Row], loss: Loss, one_row_at_a_time: bool
    ) -> tuple[dict[str, Any], list[bool]]:
        """Add an update's gradient. Return EasyR1's metrics, and whether each micro-batch had more than padding.

        EasyR1's loop gets detached log-probs, so its backward pass ends at them and leaves there the gradient `g` of
        its loss. The sum of `g * log_probs` has that same gradient, so it serves as the term `policy`. The pass back
        through the model then starts from the sum of all terms, before the next micro-batch begins.
        """
        columns, own_is_old = data.batch.clone(recurse=False), "old_log_probs" not in data.batch
        if own_is_old:
            columns["old_log_probs"] = torch.zeros_like(columns["advantages"])
        waiting: list[_Forward] = []  # the micro-batch whose gradient EasyR1's loss is about to leave
        has_tokens: list[bool] = []

        def finish() -> Tensor:
            while waiting:
                has_tokens.append(self._backward(waiting.pop(), loss))
            return torch.zeros(())

        def begin(micro_batch: Inputs, temperature: float) -> Tensor:
            finish()
            own, mask = [rows[number] for number in micro_batch[ROW].tolist()], response_mask(micro_batch)
            values = self.forward(micro_batch, temperature, own, loss)
            detached = values["log_probs"].new_zeros(mask.shape).masked_scatter(mask, values["log_probs"].detach())
            if own_is_old:
                micro_batch["old_log_probs"].copy_(detached)  # in place, because EasyR1's loop has already taken it
            values |= {name: micro_batch[name][mask] for name in ("old_log_probs", "response_mask")}
            waiting.append(_Forward(own, values, detached.requires_grad_(), mask))
            return detached

        sizes = {"global_batch_size_per_device": len(data), "ppo_epochs": 1}
        size = 1 if one_row_at_a_time else self._sizes.micro_batch_size_per_device_for_update
        sizes["micro_batch_size_per_device_for_update"] = size
        sizes["dynamic_batching"] = self._sizes.dynamic_batching and not one_row_at_a_time
        shared = None if one_row_at_a_time else self._shared
        with (
            patches.MICRO_BATCH_SIZES.during(self.config, **sizes),
            contextlib.nullcontext() if shared is None else shared.passing(self, data, trains=True),
            patches.OWN_BACKWARD.during(self, _forward_micro_batch=begin, _optimizer_step=finish),
        ):
            return self.update_policy(_KeepingRowNumbers(columns, data.non_tensor_batch, data.meta_info)), has_tokens

    def _backward(self, forward: _Forward, loss: Loss) -> bool:
        rows, values, detached, mask = forward
        assert detached.grad is not None
        gradient, real_rows = detached.grad[mask], sum(bool(row.trained.any()) for row in rows)
        if self.config.loss_avg_mode == "seq":  # EasyR1's mean over the micro-batch's rows has counted the padding
            gradient = gradient * (len(rows) / max(real_rows, 1))
        loss(rows, values | {"policy": (gradient * values["log_probs"]).sum()}).backward()
        return real_rows > 0
