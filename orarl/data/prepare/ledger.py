"""Accounts for every record: it is written for training, held out or listed as left out, and it is counted."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet

from orarl.data.clips import CLIP_MARK, END, START, WHOLE_VIDEO
from orarl.data.prepare.conversion import Converter, Notes
from orarl.data.prepare.merging import Merged
from orarl.data.prepare.outputs import Outputs
from orarl.data.prepare.selection import Fate, Selection
from orarl.data.schema import SCHEMA, SCHEMA_WITH_CLIPS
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
        self.unread: set[str] = set()  # columns
        self.has_clips = False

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
        unread = sorted(self.unread | self.converter.hidden_columns)
        return {**self.converter.describe(), "rows": self.records, **kept, **findings, "unused_columns": unread}


def write_samples(
    batches: Iterable[pa.RecordBatch],
    selection: Selection,
    merged: Merged,
    ledger_of: Sequence[Ledger],
    outputs: Outputs,
) -> None:
    """Write the samples as the selection says, and enter each in its source's ledger, `ledger_of[index]`."""
    repeated = dict.fromkeys(selection.first[selection.fates == Fate.DUPLICATE].tolist(), "")  # from index to place
    has_clips = any(ledger.has_clips for ledger in set(ledger_of))
    schema = SCHEMA_WITH_CLIPS if has_clips else SCHEMA
    with contextlib.ExitStack() as stack:
        writers = {
            fate: stack.enter_context(pyarrow.parquet.ParquetWriter(path, schema, compression="zstd"))
            for fate, path in ((Fate.TRAIN, outputs.train), (Fate.HELD_OUT, outputs.held_out))
            if (selection.fates == fate).any()
        }
        start = 0
        for batch in batches:
            fates = selection.fates[start : start + len(batch)]
            samples = merged.apply(batch, start)
            samples = _with_clips(samples) if has_clips else samples.select(SCHEMA.names)
            for fate, writer in writers.items():
                if len(chosen := samples.filter(pa.array(fates == fate))):
                    writer.write(chosen)

            columns = [fates.tolist(), *(batch[name].to_pylist() for name in ("data_source", "line", "place", "notes"))]
            for index, (fate, task, line, place, notes) in enumerate(zip(*columns, strict=True), start):
                ledger = ledger_of[index]
                if index in repeated:
                    repeated[index] = f"{ledger.file}, {place}"
                if fate in writers:
                    ledger.keep(place, task, notes, is_held_out=fate == Fate.HELD_OUT)
                elif index in merged.absorbed:
                    reason = f"its annotation is another right answer to {repeated[selection.first[index]]}"
                    ledger.notes.add("merged", f"{ledger.file}, {place}: {reason}")
                elif fate == Fate.DUPLICATE:
                    how = ", with another annotation" if selection.disagrees[index] else ""
                    ledger.leave_out(line, place, "duplicate", f"it repeats {repeated[selection.first[index]]}{how}")
                else:
                    ledger.leave_out(line, place, Fate(fate).name.lower(), _REASONS[fate])
            start += len(batch)


def _with_clips(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Return the samples with a window in the entry of every video, since all entries need the same fields."""
    videos = batch["videos"].to_pylist()
    for entries, clips in zip(videos, batch["clips"].to_pylist(), strict=True):
        for entry, (start, end) in zip(entries, clips or [WHOLE_VIDEO] * len(entries), strict=True):
            entry |= {START: start, END: end, CLIP_MARK: True}
    columns = {name: videos if name == "videos" else batch[name] for name in SCHEMA.names}
    return pa.RecordBatch.from_pydict(columns, SCHEMA_WITH_CLIPS)
