"""The guard on how far a step moves the student: the exact KL(before ‖ after) on a bounded sample of its responses."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from orarl.config import PREFIX
from orarl.losses.anchor import token_kl
from orarl.losses.reductions import distributed_masked_mean
from orarl.models.passes.response_head import Reader
from orarl.training.instructions import Instructions
from orarl.training.rows import Row, RowKind
from orarl.training.runner import Batch, Loss, Runner, Values

_POSITIONS_PER_ROW = 64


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
