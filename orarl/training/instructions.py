"""What the driver tells the workers about a step. It travels with the host's batch, under the key `INSTRUCTIONS`."""

from dataclasses import dataclass

from orarl.config import Objective
from orarl.training.demonstration_stream import EncodedDemonstration
from orarl.training.rows import RowNote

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
