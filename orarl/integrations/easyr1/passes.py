"""Runs our losses through EasyR1's own forward pass and its own loss, neither of which has a hook for them."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from verl.protocol import DataProto
from verl.utils.seqlen_balancing import prepare_dynamic_batch
from verl.workers.actor.dp_actor import DataParallelPPOActor

from orarl.integrations.easyr1 import patches
from orarl.models.passes.packing import TokenRow
from orarl.training.rows import Row
from orarl.training.runner import Loss, Values, position_ids

ROW = "orarl_row"  # a column that numbers a batch's rows, so that they can be recognised in its micro-batches

Inputs = dict[str, Any]  # the columns of one micro-batch


def pad_rows(rows: Sequence[TokenRow], model_config: Any) -> DataProto:
    """Lay rows out as EasyR1 does, with the prompts padded on the left and the responses on the right."""
    prompt_width, width = max(len(row.prompt) for row in rows), max(len(row.response) for row in rows)

    def stack(read: Callable[[TokenRow], Tensor]) -> Tensor:
        padded = [pad(read(row).cpu(), (prompt_width - len(row.prompt), width - len(row.response))) for row in rows]
        return torch.stack(padded)

    columns = {"input_ids": stack(lambda row: row.tokens), ROW: torch.arange(len(rows))}
    columns["responses"] = columns["input_ids"][:, -width:]
    columns["attention_mask"] = stack(lambda row: torch.ones_like(row.tokens))
    columns["position_ids"] = stack(lambda row: position_ids(row, model_config))
    media = np.array([row.media or {} for row in rows], object)
    return DataProto.from_dict(columns, {"multi_modal_inputs": media}).to(torch.cuda.current_device())


def split(data: DataProto, size: int, budget: int | None = None) -> Iterator[Inputs]:
    """Yield micro-batches of `size` rows or, given a budget, of about that many tokens."""
    if budget is None:
        parts = data.split(size)
    else:
        parts, _ = prepare_dynamic_batch(data, max(budget, data.batch["input_ids"].shape[1]))
    return ({**part.batch, **part.non_tensor_batch} for part in parts)


def token_budget(config: Any, size: int, rollout: Any) -> int | None:
    """With dynamic batching, EasyR1 reads a micro-batch's size as the tokens of that many rows of the full length."""
    return size * (rollout.prompt_length + rollout.response_length) if config.dynamic_batching else None


def response_mask(inputs: Inputs) -> Tensor:
    return inputs["attention_mask"][:, -inputs["responses"].shape[1] :].bool()


def response_places(inputs: Inputs, is_packed: bool) -> Tensor:
    """Return the positions that predict response tokens, in the model's rows laid end to end.

    With `.` for padding, the rows `. a b x y` and `c d e z .` give [2, 3, 7], or [1, 2, 6] once they are packed.
    """
    is_token = inputs["attention_mask"].bool()
    predicts = pad(response_mask(inputs), (is_token.shape[1] - inputs["responses"].shape[1] - 1, 1))
    return (predicts[is_token] if is_packed else predicts.flatten()).nonzero()[:, 0]


def reshard(module: Any) -> None:
    """FSDP leaves its root whole after a pass that has no backward half."""
    if torch.distributed.get_world_size() > 1:
        module._handle.reshard(True)


class _KeepingRowNumbers(DataProto):
    def select(self, batch_keys: list[str], *args: Any, **kwargs: Any) -> DataProto:
        return super().select([*batch_keys, ROW], *args, **kwargs)


class Passes(DataParallelPPOActor):
    """A second view of the actor's model, with a config of its own. It computes gradients, and never steps."""

    def __init__(self, config: Any, module: Any) -> None:
        super().__init__(copy.copy(config), module)
        self._waiting: tuple[Tensor, list[Row], Values] | None = None

    def forward(self, inputs: Inputs, temperature: float, rows: Sequence[Row], loss: Loss) -> Values:
        """Return a micro-batch's log-probs, and whatever `loss` reads from its logits."""
        values, mask, stock = {}, response_mask(inputs), self.log_probs_from_logits

        def read_logits(logits: Tensor, labels: Tensor) -> Tensor:
            if loss.reads_logits:  # without packing, EasyR1 has already cut the logits to the responses' width
                chosen = logits[response_places(inputs, True)] if self.config.padding_free else logits[mask]
                values.update(loss.reader(rows)(chosen, slice(None)))
            return stock(logits, labels)

        with patches.READ_LOGITS.during(self, log_probs_from_logits=read_logits):
            values["log_probs"] = super()._forward_micro_batch(inputs, temperature)[mask]
        return values

    def run_update(self, data: DataProto, rows: Sequence[Row], loss: Loss, size: int, is_dynamic: bool) -> Any:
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
        sizes = {"global_batch_size_per_device": len(data), "micro_batch_size_per_device_for_update": size}
        with patches.MICRO_BATCH_SIZES.during(self.config, **sizes, dynamic_batching=is_dynamic, ppo_epochs=1):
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
