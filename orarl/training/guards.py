"""Keeps a loss or gradient that is not finite away from the weights, and finds the term and the rows that caused it."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from orarl.config import PREFIX
from orarl.losses.reductions import gather_objects
from orarl.models.passes.response_head import Reader
from orarl.training.instructions import Instructions
from orarl.training.rows import Row, RowKind
from orarl.training.runner import Loss, Runner, Values
from orarl.training.saved_batch import save_batch
from orarl.training.terms import Terms

logger = logging.getLogger(__name__)

_ROWS_SHOWN = 5


def guarded_step(runner: Runner, passes: Sequence[Terms], instructions: Instructions, update: int) -> float | None:
    """Step the optimizer unless a rank's loss or gradient is not finite. Return the norm, or NaN after a skip."""
    has_bad_loss = torch.tensor(float(not math.isfinite(sum(terms.total for terms in passes))), device=runner.device)
    dist.all_reduce(has_bad_loss, dist.ReduceOp.MAX)
    if not has_bad_loss:
        norm = runner.optimizer_step()  # the host leaves the weights alone if the norm is not finite
        if norm is None or math.isfinite(norm) or runner.scales_loss:
            return norm

    step, guards = instructions.step, instructions.objective.guards
    when = f"step {step}, update {update + 1}" if step else f"first stage, update {update + 1}"
    folder = Path(instructions.nonfinite_folder, when.replace(",", "").replace(" ", "_"))
    weights_are_safe = has_bad_loss or runner.is_fsdp
    message = (
        f"The {'loss' if has_bad_loss else 'gradient'} is not finite in {when}: {_find_cause(runner, passes)}. "
        f"{'The weights did not take' if weights_are_safe else 'No checkpoint has'} this update. "
        f"{save_batch(folder, [terms.batch for terms in passes], step, runner.model_config)}"
    )
    runner.zero_grad()
    if guards.on_nonfinite == "stop":
        if runner.is_fsdp:
            message += f" ++{PREFIX}.guards.on_nonfinite=skip would go on."
        raise FloatingPointError(message)
    if runner.skipped_updates >= guards.max_skips:
        raise FloatingPointError(f"{message} {PREFIX}.guards.max_skips={guards.max_skips} allows no more skips.")
    runner.skipped_updates += 1
    if dist.get_rank() == 0:
        logger.warning("orarl: %s This is skip %d of at most %d.", message, runner.skipped_updates, guards.max_skips)
    return math.nan


def _find_cause(runner: Runner, passes: Sequence[Terms]) -> str:
    causes = []
    if runner.is_fsdp:
        for terms in passes:
            for name in terms.names:
                replay = _Replay(terms, name)
                with runner.watch_embeddings(replay.watch_embeddings):
                    terms.batch.run(replay, one_row_at_a_time=True)
                if rows := _list_rows_of_all_ranks(replay.bad_rows):
                    causes.append(f"the term `{name}` on {rows}")
    if causes:
        return "; ".join(causes)
    names = ", ".join(f"`{name}`" for terms in passes for name in terms.names)
    rows = _list_rows_of_all_ranks([row for terms in passes for row in terms.batch.rows])
    return f"no single row shows it, so it comes from {names} on all of {rows}"


class _Replay(Loss):
    """Computes one term again, on one row at a time.

    A row's own gradient shows at its embeddings. At the weights it is already mixed with that of the other ranks.
    """

    def __init__(self, terms: Terms, name: str) -> None:
        self._terms, self._name, self.reads_logits = terms, name, terms.reads_logits
        self.bad_rows: list[Row] = []

    def reader(self, rows: Sequence[Row]) -> Reader:
        return self._terms.reader(rows)

    def __call__(self, rows: Sequence[Row], values: Values) -> Tensor:
        [self._row] = rows
        loss = self._terms.compute(rows, values)[self._name]
        self._check(loss)
        return loss

    def watch_embeddings(self, _: Any, __: Any, embeddings: Tensor) -> None:
        if embeddings.requires_grad:
            embeddings.register_hook(self._check)

    def _check(self, values: Tensor) -> None:
        if not values.isfinite().all():
            self.bad_rows.append(self._row)


def _list_rows_of_all_ranks(rows: Sequence[Row]) -> str:
    own = {row.note.name for row in rows if row.kind is not RowKind.PADDING}
    names = sorted(set().union(*gather_objects(own)))
    shown = ", ".join(f"[{name}]" for name in names[:_ROWS_SHOWN])
    return f"{shown} and {len(names) - _ROWS_SHOWN} more" if len(names) > _ROWS_SHOWN else shown
