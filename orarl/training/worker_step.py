"""One step on one rank: the teacher's pass, and then the terms and the guards of each update.

A host's worker calls it in this order, on all ranks:

    step = WorkerStep(instructions, rows, runner, teacher)
    with step.guarding_drift(temperature):
        for batch in the updates of every epoch:
            batch.run(step.begin_update(batch, clip, epochs))
            step.finish_update()
"""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from orarl.errors import OraRLError
from orarl.losses.anchor import Head
from orarl.losses.reductions import gather_objects
from orarl.models.passes.packing import TokenRow
from orarl.teachers.scoring import Teacher, TeacherOutput
from orarl.teachers.translation import Gap, describe_gaps
from orarl.training.demonstration_stream import EncodedDemonstration
from orarl.training.guards import guard_drift, guarded_step
from orarl.training.instructions import Instructions
from orarl.training.rows import Row, RowKind
from orarl.training.runner import Batch, Runner
from orarl.training.terms import Clip, DemonstrationTerms, RolloutTerms, Terms


@contextlib.contextmanager
def _at_rate(optimizer: Any, rate: float | None) -> Iterator[None]:
    groups = [] if rate is None else optimizer.param_groups
    scheduled = [group["lr"] for group in groups]
    for group in groups:
        group["lr"] = rate
    try:
        yield
    finally:
        for group, value in zip(groups, scheduled, strict=True):
            group["lr"] = value


def read_share(demonstrations: Sequence[EncodedDemonstration], runner: Runner) -> tuple[list[Row], list[TokenRow]]:
    """Return this rank's rows. A rank that gets none has a spare one instead, whose copies pad its batch."""
    share = demonstrations[runner.dp_rank :: runner.dp_size]
    rows = [
        each.as_row(None if each.media is None else runner.read_media(each.media))
        for each in share or demonstrations[:1]
    ]
    return (rows, []) if share else ([], [row.tokens for row in rows])


class WorkerStep:
    def __init__(self, instructions: Instructions, rows: list[Row], runner: Runner, teacher: Teacher | None) -> None:
        """`rows` are this rank's share of the rows that the instructions describe. The first stage has none."""
        self.rows, self.instructions, self._runner = rows, instructions, runner
        self.metrics: dict[str, float] = defaultdict(float)  # those of the whole step
        self.was_skipped = False  # whether the guard skipped the latest update
        self._update = 0  # the number of the current update, counted over all epochs
        self._passes: list[Terms] = []  # the current update's
        self._head: Head | None = None
        updates = instructions.updates
        shares = [read_share(instructions.demonstrations[number::updates], runner) for number in range(updates)]
        self._demonstrations, self._spares = zip(*shares, strict=True)
        objective = instructions.objective
        if teacher is not None and (objective.offline.preferred_weight or (rows and objective.teacher_weights)):
            self._run_teacher(teacher)
        for row in rows:
            if row.note.served is not None:  # The anchor may have had the local teacher read this row too.
                hidden = None if row.teacher is None else row.teacher.hidden
                row.teacher = TeacherOutput(torch.tensor(row.note.served), torch.full((row.length,), -1), hidden)
            if row.teacher is not None and row.note.translation is not None:
                row.teacher = replace(row.teacher, log_probs=row.note.translation.sum_by_chunk(row.teacher.log_probs))
        if rows and objective.opd.weight:
            self._count_judged_tokens()

    def guarding_drift(self, temperature: float) -> contextlib.AbstractContextManager[None]:
        return guard_drift(self._runner, self.instructions, self.rows, temperature, self.metrics)

    def begin_update(self, batch: Batch, clip: Clip, epochs: int) -> Terms:
        """Return the loss with which the host must run this batch of kept rows."""
        student_moves = self.instructions.updates * epochs > 1
        objective = self.instructions.objective
        self._passes = [RolloutTerms(batch, self._runner, objective, self._head, clip if student_moves else None)]
        return self._passes[0]

    def finish_update(self) -> float | None:
        """Add the demonstrations' gradient, and step the optimizer under the guard. Return the gradient's norm."""
        runner, instructions = self._runner, self.instructions
        number = self._update % instructions.updates  # a later epoch repeats the demonstrations of the first
        if number < len(instructions.demonstrations):  # so some rank has one
            batch = runner.make_batch(self._demonstrations[number], trains=True, spare=self._spares[number])
            self._passes.append(DemonstrationTerms(batch, runner, instructions.objective.offline.preferred_weight))
            batch.run(self._passes[-1])
        skipped_before = runner.skipped_updates
        with _at_rate(runner.optimizer, instructions.rate):
            norm = guarded_step(runner, self._passes, instructions, self._update)
        self.was_skipped = runner.skipped_updates > skipped_before
        self.metrics["guards/skipped_updates"] = runner.skipped_updates
        self._update += 1
        return norm

    def reduce_update_metrics(self) -> dict[str, float]:
        """Return the latest update's metrics. A skipped update has none, since they would turn the step's into NaN."""
        if self.was_skipped:
            return {}
        return {name: value for terms in self._passes for name, value in terms.reduce_metrics().items()}

    def imitate(self, number: int) -> dict[str, float]:
        """Make one update on demonstrations alone, and return its metrics."""
        self._update = number
        self._runner.zero_grad()
        norm = self.finish_update()
        self._runner.zero_grad()
        return self.reduce_update_metrics() | ({} if norm is None or self.was_skipped else {"actor/grad_norm": norm})

    def _count_judged_tokens(self) -> None:
        """Log the share of the sampled tokens that OPD trains on. All ranks raise if it is small."""
        own = torch.cat([row.gaps[row.sampled] for row in self.rows]).bincount(minlength=len(Gap)).cpu()
        counts = np.sum(gather_objects(own.numpy(), self._runner.group), axis=0)
        if cause := describe_gaps(dict(enumerate(counts.tolist()))):
            raise OraRLError(f"{cause} Train on its responses instead, which `orarl teacher generate` writes.")
        self.metrics["opd/judged_fraction"] = float(counts[Gap.NONE] / max(counts.sum(), 1))

    def _run_teacher(self, teacher: Teacher) -> None:
        """Have the teacher read every row that some term needs."""
        objective, start = self.instructions.objective, time.perf_counter()
        head = teacher.gather_head()

        def read(rows: list[Row], keeps_hidden: bool, spare: list[TokenRow]) -> None:
            outputs = teacher.read([row.as_the_teacher_reads() for row in rows], head, keeps_hidden, spare)
            for row, output in zip(rows, outputs, strict=True):
                row.teacher = output

        if self.rows and objective.anchor.weight:
            read([row for row in self.rows if row.kind is not RowKind.PADDING], True, [self.rows[0].tokens])
            self._head = head
        elif self.rows and objective.opd.weight:
            sampled = [row for row in self.rows if row.kind is RowKind.SAMPLED and row.note.served is None]
            for row in sampled:
                row.note = row.note.translated(row.tokens, teacher.translator)
            read(sampled, False, [self.rows[0].tokens] if teacher.translator is None else [])
        if objective.offline.preferred_weight:  # in a pass apart, so that no rank skips a vision tower that others call
            read([row for rows in self._demonstrations for row in rows], False, [])
        self.metrics["teacher/seconds"] = time.perf_counter() - start
