"""The guards of an update. They keep a loss or gradient that is not finite from the weights, and limit a step's KL.

The KL is the exact KL(before ‖ after), on a bounded sample of the step's responses. A rank saves the rows of an update
that was not finite, so that a user can compute them again.
"""

import contextlib
import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from orarl.config import PREFIX
from orarl.losses.anchor import token_kl
from orarl.losses.reductions import distributed_masked_mean, gather_objects
from orarl.models.passes.response_head import Reader
from orarl.training.instructions import Instructions
from orarl.training.rows import Row, RowKind
from orarl.training.runner import Batch, Loss, Runner, Values, position_ids
from orarl.training.terms import Terms

logger = logging.getLogger(__name__)

FORMAT = 1
SAVED_COLUMNS = ("response_mask", "advantages", "old_log_probs", "ref_log_prob", "rollout_is_weights")
_ROWS_SHOWN = 5
_POSITIONS_PER_ROW = 64


def _save_batch(folder: Path, batches: Sequence[Batch], step: int, model_config: Any) -> str:
    """Write this rank's rows, and return a sentence that says where they are. All ranks call this."""
    rows = [
        _describe_row(batch, place, model_config)
        for batch in batches
        for place, row in enumerate(batch.rows)
        if row.kind is not RowKind.PADDING
    ]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        torch.save({"format": FORMAT, "step": step, "rows": rows}, folder / f"rank_{dist.get_rank()}.pt")
        outcome = f"Its batch is saved in {folder}."
    except (OSError, RuntimeError) as error:  # a full disk must not hide the cause, or leave other ranks waiting
        outcome = f"Its batch could not be saved in {folder}: {error}."
    dist.barrier()  # the first rank that raises ends all of them, so each waits until all have written
    return outcome


def _describe_row(batch: Batch, place: int, model_config: Any) -> dict[str, Any]:
    row = batch.rows[place]
    tensors = {name: column[place][: row.length] for name, column in batch.columns.items()}
    tensors |= {"prompt": row.tokens.prompt, "response": row.tokens.response}
    positions = row.tokens.positions
    tensors["position_ids"] = position_ids(row.tokens, model_config) if positions is None else positions
    if row.teacher is not None:
        tensors |= {"teacher_log_probs": row.teacher.log_probs, "teacher_likeliest": row.teacher.likeliest}
    described = {
        "sample": row.note.name,
        "is_oracle": row.kind is RowKind.ORACLE,
        "temperature": batch.temperature,
        "teacher_prompt": row.as_the_teacher_reads().prompt.tolist() if row.note.teacher_prompt else None,
        "multi_modal_inputs": dict(row.tokens.media or {}),
    }
    if row.kind is RowKind.DEMONSTRATION:
        described["weight"] = row.weight
    return described | {name: tensor.cpu().clone() for name, tensor in tensors.items()}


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
        f"{_save_batch(folder, [terms.batch for terms in passes], step, runner.model_config)}"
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


@contextlib.contextmanager
def guard_drift(
    runner: Runner, instructions: Instructions, rows: Sequence[Row], temperature: float, metrics: dict[str, float]
) -> Iterator[None]:
    """Measure the updates made inside this block, if the step is due, and raise if they go over the limit."""
    guards = instructions.objective.guards
    if not guards.kl_every or instructions.step % guards.kl_every:
        yield
        return
    chosen = _choose_rows(instructions, rows, runner.dp_rank)
    batch = runner.make_batch(chosen, trains=False, temperature=temperature, spare=[rows[0].tokens])
    before = _read_logits(batch)
    yield
    parts = [torch.zeros(0, device=runner.device)]
    for row, logits in _read_logits(batch).items():
        places = torch.arange(len(logits), device=runner.device)
        parts.append(token_kl(logits.to(runner.device), places, before[row].to(runner.device).__getitem__))
    each = torch.cat(parts)
    kl = metrics["guards/exact_kl"] = distributed_masked_mean(each, torch.ones_like(each), group=runner.group).item()
    if guards.kl_limit is not None and not kl <= guards.kl_limit:  # NaN is over the limit too
        raise RuntimeError(
            f"Step {instructions.step} moved the actor by KL(before ‖ after) = {kl:.4g}, over "
            f"{PREFIX}.guards.kl_limit={guards.kl_limit}. It is in no checkpoint. Lower the learning rate, or raise "
            "this."
        )


def _choose_rows(instructions: Instructions, rows: Sequence[Row], rank: int) -> list[Row]:
    """Return this rank's part of the sample. It is chosen by name, so that it does not depend on the placement."""
    notes = instructions.notes
    kind = RowKind.SAMPLED if any(note.kind is RowKind.SAMPLED for note in notes) else RowKind.ORACLE
    candidates = sorted((note.name, place) for place, note in enumerate(notes) if note.kind is kind)
    places = [candidates[number][1] for number in _spread(len(candidates), instructions.objective.guards.kl_rows)]
    return [rows[place % len(rows)] for place in places if place // len(rows) == rank]


def _spread(count: int, limit: int) -> list[int]:
    """Return at most `limit` evenly spaced numbers below `count`: `_spread(10, 3)` is [0, 3, 6]."""
    chosen = min(count, limit)
    return [number * count // chosen for number in range(chosen)]


def _read_logits(batch: Batch) -> dict[Row, Tensor]:
    sample = _LogitSample()
    batch.run(sample)
    return {row: torch.cat(parts) for row, parts in sample.logits.items()}


class _LogitSample(Loss):
    """Keeps the logits at a few positions of each response, on the CPU."""

    reads_logits = True

    def __init__(self) -> None:
        self.logits: dict[Row, list[Tensor]] = defaultdict(list)

    def reader(self, rows: Sequence[Row]) -> Reader:
        lengths = [row.length for row in rows]
        row_of_token = torch.full((sum(lengths),), -1)  # -1 on the tokens that are not kept
        for number, own in enumerate(row_of_token.split(lengths)):
            if rows[number].kind is not RowKind.PADDING:
                own[_spread(len(own), _POSITIONS_PER_ROW)] = number

        def read(logits: Tensor, part: slice) -> Values:
            for number in set(row_of_token[part].tolist()) - {-1}:
                self.logits[rows[number]].append(logits[row_of_token[part] == number].cpu())
            return {}

        return read

    def __call__(self, rows: Sequence[Row], values: Values) -> Tensor:
        return torch.zeros(())
