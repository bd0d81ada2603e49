"""What the driver tells the workers about a step. It travels with the host's batch, under the key `INSTRUCTIONS`."""

import time
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from orarl.algorithm.groups import Ints
from orarl.config import Objective
from orarl.teachers.served import ServedTeachers
from orarl.training.demonstration_stream import EncodedDemonstration
from orarl.training.placement import Placement
from orarl.training.rows import PADDING, RowKind, RowNote
from orarl.training.run import TrainingRun
from orarl.training.screening import Screened

INSTRUCTIONS = "orarl_instructions"


@dataclass(frozen=True, eq=False)
class Instructions:
    step: int  # 0 before the first step
    objective: Objective
    notes: list[RowNote]  # for the rows of all ranks, in the order of their placement
    updates: int  # in each PPO epoch
    demonstrations: list[EncodedDemonstration]  # they are dealt to the updates in turn
    nonfinite_folder: str
    rate: float | None = None  # the learning rate of a stage that has its own

    def notes_of(self, rank: int, rows: int) -> list[RowNote]:
        """Return the notes of one data-parallel rank. Every rank has the same number of `rows`."""
        return self.notes[rank * rows : (rank + 1) * rows]


def write_instructions(run: TrainingRun, step: Screened, placement: Placement, updates: int) -> Instructions:
    note_of_row = _write_notes(step)
    if run.served is not None and step.objective.opd.weight:
        _ask_servers(run.served, step, note_of_row, step.rollouts(np.unique(placement.rows)))
    pairs = zip(placement.rows, placement.is_padding, strict=True)
    notes = [PADDING if is_padding else note_of_row[row] for row, is_padding in pairs]
    demonstrations, metrics = run.demonstrations.for_step(step.number)
    step.metrics.update(metrics | placement.metrics | {"orarl/padding_rows": float(placement.is_padding.sum())})
    step.metrics.update({} if step.rate is None else {"opd/lr": step.rate})
    return Instructions(step.number, step.objective, notes, updates, demonstrations, run.nonfinite_folder, step.rate)


def _write_notes(step: Screened) -> list[RowNote]:
    notes, rollouts_seen = [], Counter[int]()
    for group, is_oracle in zip(step.groups.of_row.tolist(), step.groups.is_oracle, strict=True):
        name, teacher_prompt = step.groups.ids[group], step.prompts[group].teacher_prompt
        if is_oracle:
            notes.append(RowNote(f"{name}, the oracle", RowKind.ORACLE, teacher_prompt))
        else:
            rollouts_seen[group] += 1
            notes.append(RowNote(f"{name}, rollout {rollouts_seen[group]}", RowKind.SAMPLED, teacher_prompt))
    return notes


def _ask_servers(served: ServedTeachers, step: Screened, notes: list[RowNote], rollouts: Ints) -> None:
    """Add their teacher's log-probs to the notes of those of these rollouts that have a teacher at a server."""
    start, tasks = time.perf_counter(), [step.prompts[group].task for group in step.groups.of_row]
    teachers = {row: teacher for row in rollouts if (teacher := served.find(tasks[row]))}
    if numbers := list(teachers):
        rows = []
        for number, row in zip(numbers, step.rows.read_tokens(np.array(numbers)), strict=True):
            notes[number] = notes[number].translated(row, teachers[number].translator)
            rows.append(notes[number].as_the_teacher_reads(row))
        answers = served.read(rows, [tasks[n] for n in numbers], [notes[n].name for n in numbers])
        for number, log_probs in zip(numbers, answers, strict=True):
            notes[number] = replace(notes[number], served=log_probs)
    step.metrics["teacher/server_seconds"] = time.perf_counter() - start
