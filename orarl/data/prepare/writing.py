"""The spool's rows into the training file, the held-out file or the list of those left out."""

import contextlib
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet

from orarl.data.prepare.ledger import Ledger
from orarl.data.prepare.outputs import Outputs
from orarl.data.prepare.selection import Fate, Selection
from orarl.data.prepare.spool import PLACE_COLUMNS, Spool
from orarl.data.schema import SCHEMA

_REASONS: dict[int, str] = {
    Fate.MEDIA_CAP: "its media have as many prompts as max_per_media allows",
    Fate.OVER_QUOTA: "its source's quota is full",
    Fate.SHARES_HELD_OUT_MEDIA: "it shares media with a held-out row",
}


def write_rows(spool: Spool, selection: Selection, ledgers: Sequence[Ledger], outputs: Outputs) -> None:
    """`ledgers` has each row's."""
    fates, start = selection.fates, 0
    places = dict.fromkeys(selection.first[fates == Fate.DUPLICATE].tolist(), "")  # of the rows that others repeat
    with contextlib.ExitStack() as stack:
        writers = {
            fate: stack.enter_context(pyarrow.parquet.ParquetWriter(path, SCHEMA, compression="zstd"))
            for fate, path in ((Fate.TRAIN, outputs.train), (Fate.HELD_OUT, outputs.held_out))
            if (fates == fate).any()
        }
        for batch in spool.read():
            own = fates[start : start + len(batch)]
            for fate, writer in writers.items():
                if len(chosen := batch.select(SCHEMA.names).filter(pa.array(own == fate))):
                    writer.write(chosen)

            columns = [batch[name].to_pylist() for name in ("data_source", *PLACE_COLUMNS)]
            for row, (fate, task, line, place, notes) in enumerate(zip(own.tolist(), *columns, strict=True), start):
                ledger = ledgers[row]
                if row in places:
                    places[row] = f"{ledger.file}, {place}"
                if fate in writers:
                    (ledger.train if fate == Fate.TRAIN else ledger.held_out)[task] += 1
                    for kind, reason in notes:
                        ledger.notes.add(kind, f"{ledger.file}, {place}: {reason}")
                elif fate == Fate.DUPLICATE:
                    how = ", with another annotation" * bool(selection.disagrees[row])
                    ledger.leave_out(line, place, "duplicate", f"it repeats {places[selection.first[row]]}{how}")
                else:
                    ledger.leave_out(line, place, Fate(fate).name.lower(), _REASONS[fate])
            start += len(batch)
