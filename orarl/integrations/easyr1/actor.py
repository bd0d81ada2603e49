"""EasyR1's actor as the `Runner` of our terms and guards. Its forward pass and its loss have no hook for them."""

import contextlib
import copy
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import ray
import torch
import torch.distributed as dist
from torch import Tensor
from verl.protocol import DataProto
from verl.workers.actor.dp_actor import DataParallelPPOActor

from orarl.integrations.easyr1 import patches
from orarl.integrations.easyr1.rows import (
    ROW,
    Inputs,
    pad_rows,
    read_rows,
    reshard,
    response_mask,
    response_places,
    split,
    token_budget,
)
from orarl.integrations.easyr1.shared_prompts import SharedPasses, SharingActor
from orarl.losses.opd import ClippedRatio
from orarl.losses.reductions import gather_objects
from orarl.losses.softmax import token_log_probs
from orarl.models.passes.packing import TokenRow
from orarl.teachers.scoring import Teacher
from orarl.training.guards import SAVED_COLUMNS
from orarl.training.instructions import INSTRUCTIONS, Instructions
from orarl.training.rows import Row
from orarl.training.runner import Batch, Loss, Runner, Values, even_out
from orarl.training.worker_step import WorkerStep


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


class Actor(SharingActor, Runner):
    def __init__(
        self,
        config: Any,
        module: Any,
        optimizer: Any,
        group: Any,
        teacher: Teacher | None,
        shared: SharedPasses | None,
        process_media: Callable[[DataProto], None],
    ) -> None:
        """`config` is the section `worker` of EasyR1's config. `process_media` adds a batch's `multi_modal_inputs`."""
        super().__init__(config.actor, module, optimizer)
        self._process_media = process_media
        self.passes, self.teacher, self.shared = Passes(config.actor, module, shared), teacher, shared
        self.model_config, self.rollout_config = module.config, config.rollout
        self.optimizer, self.optimizer_step = optimizer, lambda: self._optimizer_step().item()
        self.device = torch.device(torch.cuda.current_device())
        self.group, self.dp_rank, self.dp_size = group, dist.get_rank(group), dist.get_world_size(group)

    def update_policy(self, data: DataProto) -> dict[str, Any]:
        """Make all updates of a step. Return a list of values for each metric, which EasyR1 averages."""
        instructions: Instructions = data.meta_info[INSTRUCTIONS]
        config, masks = self.config, data.batch["response_mask"].cpu()
        columns = data.batch.select("input_ids", "attention_mask", "position_ids", "responses").cpu()
        notes = instructions.notes_of(self.dp_rank, len(data))
        rows = map(Row.from_host, notes, read_rows({**columns, **data.non_tensor_batch}), masks, masks)
        step = WorkerStep(instructions, list(rows), self, self.teacher)
        bounds = {"lowest": 1 - config.clip_ratio_low, "highest": 1 + config.clip_ratio_high}
        clip = functools.partial(ClippedRatio, **bounds, highest_when_negative=config.clip_ratio_dual)

        size, metrics = len(data) // instructions.updates, defaultdict(list)
        with step.guarding_drift(data.meta_info["temperature"]):
            for _ in range(config.ppo_epochs):
                for start in range(0, len(data), size):
                    batch = _UpdateBatch(self, data[start : start + size], step.rows[start : start + size])
                    batch.run(step.begin_update(batch, clip, config.ppo_epochs))
                    if self.shared is not None and self.shared.computed_tokens:
                        tokens = gather_objects(self.shared.computed_tokens, self.group)
                        step.metrics["speed/computed_tokens"] += sum(tokens)
                    metrics["actor/grad_norm"].append(step.finish_update())
                    for name, value in step.reduce_update_metrics().items():
                        metrics[name].append(value)
                    if not step.was_skipped:
                        for name, values in batch.metrics.items():
                            metrics[name] += values
        return {**metrics, **step.metrics}

    def make_batch(
        self, rows: Sequence[Row], *, trains: bool, temperature: float = 1.0, spare: Sequence[TokenRow] = ()
    ) -> Batch:
        return _OwnBatch(self, rows, trains, temperature, spare)

    def read_media(self, media: Any) -> dict[str, Any]:
        files, settings = ray.get(media)
        columns = {"uid": np.array([media.hex()], object), "multi_modal_data": np.array([files], object)}
        self._process_media(row := DataProto(non_tensor_batch=columns, meta_info=settings))
        return dict(row.non_tensor_batch["multi_modal_inputs"][0])

    def watch_embeddings(self, hook: Callable[..., None]) -> contextlib.AbstractContextManager[Any]:
        return patches.MODEL_HOOKS.after_forward(self.actor_module.get_input_embeddings(), hook)

    def zero_grad(self) -> None:
        self.optimizer.zero_grad()


class _UpdateBatch(Batch):
    """The kept rows of one update, on which EasyR1 computes its own loss."""

    def __init__(self, actor: Actor, data: DataProto, rows: list[Row]) -> None:
        self._actor, self._data, self.rows, self.temperature = actor, data, rows, data.meta_info["temperature"]
        data.batch[ROW] = torch.arange(len(rows))
        renamed = {name.replace("ref_log_probs", "ref_log_prob"): column for name, column in data.batch.items()}
        self.columns = {name: renamed[name] for name in SAVED_COLUMNS if name in renamed}

    def run(self, loss: Loss, one_row_at_a_time: bool = False) -> None:
        metrics, has_tokens = self._actor.passes.run_update(self._data, self.rows, loss, one_row_at_a_time)
        if one_row_at_a_time:
            return
        del metrics["actor/grad_norm"]
        self.metrics = {}  # without the micro-batches of padding, each of which would count as a 0
        for name, values in metrics.items():
            if isinstance(values, list):
                self.metrics[name] = list(itertools.compress(values, has_tokens))
            elif name == "actor/kl_loss" and not has_tokens[-1]:  # EasyR1 keeps only the last micro-batch's
                self.metrics[name] = []
            else:
                self.metrics[name] = [values]


class _OwnBatch(Batch):
    """Demonstrations, or the rows on which the drift is measured."""

    def __init__(
        self, actor: Actor, rows: Sequence[Row], trains: bool, temperature: float, spare: Sequence[TokenRow]
    ) -> None:
        self._actor, self._trains, self.temperature, self.columns = actor, trains, temperature, {}
        config = actor.config
        size = config.micro_batch_size_per_device_for_update
        if not trains:
            size = config.micro_batch_size_per_device_for_experience
        even = even_out([row.tokens for row in rows], spare, size, actor.group, actor.device)
        self.rows = [*rows, *map(Row.padding, even.rows[len(rows) :])]
        self._data, self._size = pad_rows(even.rows, actor.model_config), even.micro_batch_size
        self._budget = token_budget(config, size, actor.rollout_config)

    def run(self, loss: Loss, one_row_at_a_time: bool = False) -> None:
        module = self._actor.actor_module
        parts = split(self._data, 1) if one_row_at_a_time else split(self._data, self._size, self._budget)
        module.train(self._trains)
        for inputs in parts:
            rows = [self.rows[number] for number in inputs[ROW].tolist()]
            with torch.set_grad_enabled(self._trains):
                value = loss(rows, self._actor.passes.forward(inputs, self.temperature, rows, loss))
            if self._trains:
                value.backward()
        if not self._trains:
            reshard(module)
