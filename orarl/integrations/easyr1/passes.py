"""Runs our losses through EasyR1's own forward pass and its own loss, neither of which has a hook for them."""

import contextlib
import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from verl.protocol import DataProto
from verl.workers.actor.dp_actor import DataParallelPPOActor

from orarl.integrations.easyr1 import patches
from orarl.integrations.easyr1.padded_rows import ROW, Inputs, response_mask, response_places
from orarl.integrations.easyr1.shared_prompts import SharedPrompts
from orarl.losses.softmax import token_log_probs
from orarl.training.rows import Row
from orarl.training.runner import Loss, Values


class _KeepingRowNumbers(DataProto):
    def select(self, batch_keys: list[str], *args: Any, **kwargs: Any) -> DataProto:
        return super().select([*batch_keys, ROW], *args, **kwargs)


class Passes(DataParallelPPOActor):
    """A second view of the actor's model, with a config of its own. It computes gradients, and never steps."""

    def __init__(self, config: Any, module: Any, shared: SharedPrompts | None) -> None:
        super().__init__(copy.copy(config), module)
        self._sizes, self._shared = config, shared  # The driver changes the sizes in the actor's own config.
        self._waiting: tuple[Tensor, list[Row], Values] | None = None

    def forward(self, inputs: Inputs, temperature: float, rows: Sequence[Row], loss: Loss) -> Values:
        """Return a micro-batch's log-probs, and whatever `loss` reads from its logits."""
        values, mask, stock = {}, response_mask(inputs), self.log_probs_from_logits
        if self._shared is not None and self._shared.is_on:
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

    def run_update(self, data: DataProto, rows: Sequence[Row], loss: Loss, one_row_at_a_time: bool) -> Any:
        """Add the gradient of one update to the weights', and return EasyR1's metrics for each micro-batch.

        EasyR1's loop gets detached log-probs, so its backward pass ends at them and leaves there the gradient `g` of
        its loss. The sum of `g * log_probs` has that same gradient, so it serves as the term `policy`. The pass back
        through the model then starts from the sum of all terms, before the next micro-batch begins.
        """
        self._rows, self._loss, self._own_is_old = rows, loss, "old_log_probs" not in data.batch
        self.has_tokens: list[bool] = []  # for each micro-batch, whether it holds anything but padding
        columns = data.batch.clone(recurse=False)
        if self._own_is_old:
            columns["old_log_probs"] = torch.zeros_like(columns["advantages"])
        sizes = {"global_batch_size_per_device": len(data), "ppo_epochs": 1}
        size = 1 if one_row_at_a_time else self._sizes.micro_batch_size_per_device_for_update
        sizes["micro_batch_size_per_device_for_update"] = size
        sizes["dynamic_batching"] = self._sizes.dynamic_batching and not one_row_at_a_time
        with patches.MICRO_BATCH_SIZES.during(self.config, **sizes), contextlib.ExitStack() as sharing:
            if self._shared is not None and not one_row_at_a_time:
                sharing.enter_context(self._shared.passing(self, data, trains=True))
            metrics = self.update_policy(_KeepingRowNumbers(columns, data.non_tensor_batch, data.meta_info))
        del self._rows, self._loss  # they hold the teacher's last layer
        return metrics

    def _forward_micro_batch(self, micro_batch: Inputs, temperature: float) -> Tensor:
        self._backward()
        rows, mask = [self._rows[number] for number in micro_batch[ROW].tolist()], response_mask(micro_batch)
        values = self.forward(micro_batch, temperature, rows, self._loss)
        detached = values["log_probs"].new_zeros(mask.shape).masked_scatter(mask, values["log_probs"].detach())
        if self._own_is_old:
            micro_batch["old_log_probs"].copy_(detached)  # in place, because EasyR1's loop has already taken it
        values |= {name: micro_batch[name][mask] for name in ("old_log_probs", "response_mask")}
        self._waiting, self._mask = (detached.requires_grad_(), rows, values), mask
        return detached

    def _optimizer_step(self) -> Tensor:
        self._backward()
        return torch.zeros(())

    def _backward(self) -> None:
        if self._waiting is None:
            return
        (detached, rows, values), self._waiting = self._waiting, None
        assert detached.grad is not None
        gradient, real_rows = detached.grad[self._mask], sum(bool(row.trained.any()) for row in rows)
        if self.config.loss_avg_mode == "seq":  # EasyR1's mean over the micro-batch's rows has counted the padding
            gradient = gradient * (len(rows) / max(real_rows, 1))
        self.has_tokens.append(real_rows > 0)
        self._loss(rows, values | {"policy": (gradient * values["log_probs"]).sum()}).backward()
