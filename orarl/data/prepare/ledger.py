"""Accounts for every record: it is written for training, held out or listed as left out, and it is counted."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from orarl.data.prepare.conversion import Converter
from orarl.data.prepare.outputs import Outputs
from orarl.data.prepare.own_reward import unpack
from orarl.data.prepare.repeats import Repeats
from orarl.data.prepare.selection import Fate
from orarl.data.schema import SCHEMA
from orarl.data.tally import Tally
from orarl.errors import excerpt

_REASONS: dict[int, str] = {
    Fate.MEDIA_CAP: "its media have as many prompts as max_per_media allows",
    Fate.OVER_QUOTA: "its source's quota is full",
    Fate.SHARES_HELD_OUT_MEDIA: "it shares its media, question, dialogue or group with a held-out row",
}


class Ledger:
    def __init__(self, converter: Converter, listing: TextIO) -> None:
        self.converter, self.file, self._listing = converter, str(converter.source.input), listing
        self.records = 0
        self.train: Counter[str] = Counter()  # by task
        self.held_out: Counter[str] = Counter()
        self.left_out, self.notes = Tally(), Tally()
        self.unread: set[str] = set()  # columns

    def leave_out(self, line: int, place: str, kind: str, reason: str) -> None:
        self.left_out.add(kind, f"{self.file}, {place}: {reason}")
        entry = {"file": self.file, "line": line, "place": place, "kind": kind, "reason": reason}
        self._listing.write(json.dumps(entry) + "\n")

    def describe(self) -> dict[str, Any]:
        kept: Any = {"train": dict(sorted(self.train.items())), "held_out": dict(sorted(self.held_out.items()))}
        findings = {"left_out": self.left_out.describe(), "notes": self.notes.describe()}
        kept |= {"labels": self.converter.labels} if "label" in self.train and self.converter.has_task else {}
        unread = sorted(self.unread | self.converter.hidden_columns)
        return {**self.converter.describe(), "rows": self.records, **kept, **findings, "unused_columns": unread}


def write_samples(
    batches: Iterable[Any], schema: Any, fates: Any, repeats: Repeats, ledger_of: Sequence[Ledger], outputs: Outputs
) -> None:
    """Write the samples as their fates say, and enter each in its source's ledger, `ledger_of[index]`."""
    repeated = dict.fromkeys(repeats.first[fates == Fate.DUPLICATE].tolist(), "")  # from index to place
    with contextlib.ExitStack() as stack:
        writers = {
            fate: stack.enter_context(pyarrow.parquet.ParquetWriter(path, schema, compression="zstd"))
            for fate, path in ((Fate.TRAIN, outputs.train), (Fate.HELD_OUT, outputs.held_out))
            if (fates == fate).any()
        }
        start = 0
        for batch in batches:
            own_fates, samples = fates[start : start + len(batch)], batch.select(SCHEMA.names)
            if repeats.truths or schema is not SCHEMA:
                rows = list(map(unpack, samples.to_pylist()))
                for index in repeats.truths.keys() & range(start, start + len(rows)):
                    rows[index - start]["reward_model"]["ground_truth"] = repeats.truths[index]
                samples = pa.RecordBatch.from_pylist(rows, schema)
            for fate, writer in writers.items():
                if len(chosen := samples.take(np.flatnonzero(own_fates == fate))):
                    writer.write(chosen)

            columns = [
                own_fates.tolist(),
                *batch.select(["data_source", "line", "place", "notes"]).to_pydict().values(),
            ]
            for index, (fate, task, line, place, notes) in enumerate(zip(*columns, strict=True), start):
                ledger = ledger_of[index]
                if index in repeated:
                    repeated[index] = f"{ledger.file}, {place}"
                if fate in writers:
                    (ledger.train if fate == Fate.TRAIN else ledger.held_out)[task] += 1
                    for kind, reason in notes:
                        ledger.notes.add(kind, f"{ledger.file}, {place}: {reason}")
                elif fate == Fate.CONFLICT:
                    one, other = map(excerpt, repeats.conflicts[repeats.first[index]])
                    ledger.leave_out(line, place, "conflict", f"its prompt has the annotations {one} and {other}")
                elif fate != Fate.DUPLICATE:
                    ledger.leave_out(line, place, Fate(fate).name.lower(), _REASONS[fate])
                elif index in repeats.absorbed and fates[repeats.first[index]] in writers:
                    reason = f"its annotation is another right answer to {repeated[repeats.first[index]]}"
                    ledger.notes.add("merged", f"{ledger.file}, {place}: {reason}")
                else:
                    ledger.leave_out(line, place, "duplicate", f"it repeats {repeated[repeats.first[index]]}")
            start += len(batch)
