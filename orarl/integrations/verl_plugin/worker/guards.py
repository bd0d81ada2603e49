"""Keeps a loss or gradient that is not finite from the weights, and finds where it came from."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import Tensor
from verl.utils import tensordict_utils
from verl.utils.device import get_device_id

from orarl.config import PREFIX
from orarl.integrations.verl_plugin.switch import FSDP_ENGINES
from orarl.integrations.verl_plugin.worker.fast_inputs import ONE_ROW_AT_A_TIME
from orarl.integrations.verl_plugin.worker.instructions import Order
from orarl.integrations.verl_plugin.worker.logits_loss import LogitsLoss, Outputs
from orarl.integrations.verl_plugin.worker.terms import OfflineTerms, Terms
from orarl.integrations.verl_plugin.worker.token_rows import FILLER, ROW, read_rows
from orarl.losses.reductions import gather_objects
from orarl.models.passes.response_head import Reader

logger = logging.getLogger(__name__)

BATCH_FORMAT = 1
_SAVED_COLUMNS = ("response_mask", "advantages", "old_log_probs", "ref_log_prob", "rollout_is_weights")
_SAMPLES_SHOWN = 5

Faults = dict[str, set[str]]  # the samples of each term


class NonFiniteGuard:
    def __init__(self, engine: Any) -> None:
        self._engine, self.skipped = engine, 0
        self._is_fsdp = engine.engine_config.strategy in FSDP_ENGINES

    def step(self, optimizer_step: Callable[[], float], passes: Sequence[Terms], order: Order, update: int) -> float:
        """Step unless any rank's loss or gradient is not finite. Returns the gradient's norm, or NaN after a skip."""
        is_bad = torch.tensor(float(not math.isfinite(sum(terms.total for terms in passes))), device=get_device_id())
        dist.all_reduce(is_bad, dist.ReduceOp.MAX)
        if not is_bad:
            # verl leaves the weights alone where the norm, the same on all ranks, is not finite.
            norm = optimizer_step()
            if norm is None or math.isfinite(norm) or getattr(self._engine, "scaler", None):  # float16 seeks its scale
                return norm

        when = f"step {order.step}, update {update + 1}" if order.step else f"warm-up step {update + 1}"
        folder = Path(order.folder) / when.replace(",", "").replace(" ", "_")
        has_stepped = not is_bad and not self._is_fsdp  # only that engine is known to check the norm first
        message = (
            f"The {'loss' if is_bad else 'gradient'} is not finite in {when}: {self._find_cause(passes)}. "
            f"{'No checkpoint has' if has_stepped else 'The weights did not take'} this update. "
            f"{_save(folder, passes, order.step)}"
        )
        self._engine.optimizer_zero_grad()
        guards = order.objective.guards
        if guards.on_nonfinite == "stop":
            raise FloatingPointError(message + f" ++{PREFIX}.guards.on_nonfinite=skip would go on." * self._is_fsdp)
        if self.skipped >= guards.max_skips:
            raise FloatingPointError(f"{message} {PREFIX}.guards.max_skips={guards.max_skips} allows no more skips.")
        self.skipped += 1
        if dist.get_rank() == 0:
            logger.warning("orarl: %s This is skip %d of at most %d.", message, self.skipped, guards.max_skips)
        return math.nan

    def _find_cause(self, passes: Sequence[Terms]) -> str:
        faults: Faults = defaultdict(set)
        if self._is_fsdp:
            for terms in passes:
                for name in terms.names:
                    faults[name] |= self._replay(terms, name)
        if found := _of_all_ranks(faults):
            return "; ".join(f"the term `{name}` on {_list(samples)}" for name, samples in found.items())
        names = ", ".join(f"`{name}`" for terms in passes for name in terms.names)
        everything = {
            names: {name for terms in passes for row in terms.data[ROW].tolist() for name in _name(terms, row)}
        }
        return f"no single row shows it, so it comes from {names} on all of {_list(_of_all_ranks(everything)[names])}"

    def _replay(self, terms: Terms, name: str) -> set[str]:
        """Run one term again, a row at a time. A row's own gradient shows at its embeddings, before ranks mix it."""
        replay, data = _Replay(terms, name), terms.data.clone(recurse=False)
        options = {"use_dynamic_bsz": False, "micro_batch_size_per_gpu": 1, ONE_ROW_AT_A_TIME: True}
        tensordict_utils.assign_non_tensor(data, **options)
        with self._engine.module.get_input_embeddings().register_forward_hook(replay.watch):
            self._engine.forward_backward_batch(data, replay)
        return replay.samples


class _Replay(LogitsLoss):
    def __init__(self, terms: Terms, name: str) -> None:
        self._terms, self._name, self._row = terms, name, FILLER
        self.samples: set[str] = set()

    def reader(self, data: TensorDict) -> Reader:
        return self._terms.reader(data)

    def loss(self, model_output: Outputs, data: TensorDict) -> tuple[Tensor, dict[str, Any]]:
        self._row, loss = int(data[ROW]), self._terms.compute(model_output, data)[self._name]
        self._check(loss)
        return loss, {}

    def watch(self, _: Any, __: Any, embeddings: Tensor) -> None:
        if embeddings.requires_grad:
            embeddings.register_hook(self._check)

    def _check(self, values: Tensor) -> None:
        if not values.isfinite().all():
            self.samples.update(_name(self._terms, self._row))


def _name(terms: Terms, row: int) -> list[str]:
    """Padding has none."""
    note = None if row == FILLER else terms.notes[row]
    return [] if note is None else [note.name]


def _of_all_ranks(faults: Faults) -> Faults:
    everyone = gather_objects(dict(faults))
    merged = {name: set().union(*(theirs[name] for theirs in everyone)) for name in faults}
    return {name: samples for name, samples in merged.items() if samples}


def _list(samples: set[str]) -> str:
    shown = ", ".join(f"[{name}]" for name in sorted(samples)[:_SAMPLES_SHOWN])
    return shown + f" and {len(samples) - _SAMPLES_SHOWN} more" * (len(samples) > _SAMPLES_SHOWN)


def _save(folder: Path, passes: Sequence[Terms], step: int) -> str:
    """Write this rank's rows, and say so. Returns when all have, as the first error ends every rank."""
    rows = []
    for terms in passes:
        data = terms.data
        for place, (number, row) in enumerate(zip(data[ROW].tolist(), read_rows(data), strict=True)):
            if number == FILLER or (note := terms.notes[number]) is None:
                continue
            tensors = {name: data[name][place][: len(row.response)] for name in _SAVED_COLUMNS if name in data}
            tensors |= {"prompt": row.prompt, "response": row.response, "position_ids": row.positions}
            if (scores := terms.scores[number]) is not None:
                tensors |= {"teacher_log_probs": scores.log_probs, "teacher_likeliest": scores.likeliest}
            plain = {"sample": note.name, "is_oracle": note.is_oracle, "temperature": data["temperature"]}
            plain |= {"teacher_prompt": note.teacher_prompt, "multi_modal_inputs": dict(row.media or {})}
            if isinstance(terms, OfflineTerms):
                plain["weight"] = terms.weights[number]
            rows.append(plain | {name: tensor.cpu().clone() for name, tensor in tensors.items()})
    try:
        folder.mkdir(parents=True, exist_ok=True)
        torch.save({"format": BATCH_FORMAT, "step": step, "rows": rows}, folder / f"rank_{dist.get_rank()}.pt")
        outcome = f"Its batch is saved in {folder}."
    except (OSError, RuntimeError) as error:  # a full disk must not hide the cause, or leave other ranks waiting
        outcome = f"Its batch could not be saved in {folder}: {error}."
    dist.barrier()
    return outcome
