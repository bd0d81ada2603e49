"""Writes each usable sample to the training file, the held-out file or the list of those left out."""

import contextlib
from collections.abc import Iterable, Sequence

import pyarrow as pa
import pyarrow.parquet

from orarl.data.prepare.ledger import Ledger
from orarl.data.prepare.outputs import Outputs
from orarl.data.prepare.selection import Fate, Selection
from orarl.data.schema import SCHEMA

_REASONS: dict[int, str] = {
    Fate.MEDIA_CAP: "its media have as many prompts as max_per_media allows",
    Fate.OVER_QUOTA: "its source's quota is full",
    Fate.SHARES_HELD_OUT_MEDIA: "it shares media with a held-out row",
}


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
