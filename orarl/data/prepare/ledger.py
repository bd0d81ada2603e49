"""Accounts for every record: it is written for training, held out or listed as left out, and it is counted."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet

from orarl.data.prepare.conversion import Converter, Notes
from orarl.data.prepare.outputs import Outputs
from orarl.data.prepare.selection import Fate, Selection
from orarl.data.schema import SCHEMA
from orarl.data.tally import Tally

_REASONS: dict[int, str] = {
    Fate.MEDIA_CAP: "its media have as many prompts as max_per_media allows",
    Fate.OVER_QUOTA: "its source's quota is full",
    Fate.SHARES_HELD_OUT_MEDIA: "it shares media with a held-out row",
}


class Ledger:
    def __init__(self, converter: Converter, listing: TextIO) -> None:
        self.converter = converter
        self._listing = listing
        self.file = str(converter.source.input)
        self.records = 0
        self.train: Counter[str] = Counter()  # by task
        self.held_out: Counter[str] = Counter()
        self.left_out, self.notes = Tally(), Tally()

    def keep(self, place: str, task: str, notes: Notes, is_held_out: bool) -> None:
        counts = self.held_out if is_held_out else self.train
        counts[task] += 1
        for kind, reason in notes:
            self.notes.add(kind, f"{self.file}, {place}: {reason}")

    def leave_out(self, line: int, place: str, kind: str, reason: str) -> None:
        self.left_out.add(kind, f"{self.file}, {place}: {reason}")
        entry = {"file": self.file, "line": line, "place": place, "kind": kind, "reason": reason}
        self._listing.write(json.dumps(entry) + "\n")

    def describe(self) -> dict[str, Any]:
        kept = {"train": dict(sorted(self.train.items())), "held_out": dict(sorted(self.held_out.items()))}
        findings = {"left_out": self.left_out.describe(), "notes": self.notes.describe()}
        return {**self.converter.describe(), "rows": self.records, **kept, **findings}


def write_samples(
    batches: Iterable[pa.RecordBatch], selection: Selection, ledger_of: Sequence[Ledger], outputs: Outputs
) -> None:
    """Write the samples as the selection says, and enter each in its source's ledger, `ledger_of[index]`."""
    repeated = dict.fromkeys(selection.first[selection.fates == Fate.DUPLICATE].tolist(), "")  # from index to place
    with contextlib.ExitStack() as stack:
        writers = {
            fate: stack.enter_context(pyarrow.parquet.ParquetWriter(path, SCHEMA, compression="zstd"))
            for fate, path in ((Fate.TRAIN, outputs.train), (Fate.HELD_OUT, outputs.held_out))
            if (selection.fates == fate).any()
        }
        start = 0
        for batch in batches:
            fates = selection.fates[start : start + len(batch)]
            for fate, writer in writers.items():
                if len(chosen := batch.select(SCHEMA.names).filter(pa.array(fates == fate))):
                    writer.write(chosen)

            columns = [fates.tolist(), *(batch[name].to_pylist() for name in ("data_source", "line", "place", "notes"))]
            for index, (fate, task, line, place, notes) in enumerate(zip(*columns, strict=True), start):
                ledger = ledger_of[index]
                if index in repeated:
                    repeated[index] = f"{ledger.file}, {place}"
                if fate in writers:
                    ledger.keep(place, task, notes, is_held_out=fate == Fate.HELD_OUT)
                elif fate == Fate.DUPLICATE:
                    how = ", with another annotation" if selection.disagrees[index] else ""
                    ledger.leave_out(line, place, "duplicate", f"it repeats {repeated[selection.first[index]]}{how}")
                else:
                    ledger.leave_out(line, place, Fate(fate).name.lower(), _REASONS[fate])
            start += len(batch)
