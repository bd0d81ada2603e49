"""Usable rows on the disk, from their conversion until the selection has seen them all."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from orarl.data.schema import SCHEMA

PLACE_COLUMNS = ["line", "place", "notes"]
SPOOL_SCHEMA = pa.schema(
    [*SCHEMA, ("line", pa.int64()), ("place", pa.string()), ("notes", pa.list_(pa.list_(pa.string())))]
)


class Spool:
    def __init__(self, path: Path) -> None:
        self._path = str(path)
        self._writer = pa.ipc.new_stream(self._path, SPOOL_SCHEMA, options=pa.ipc.IpcWriteOptions(compression="lz4"))

    def add(self, rows: pa.RecordBatch) -> None:
        self._writer.write(rows)

    def read(self) -> Iterator[pa.RecordBatch]:
        """Ends the writing."""
        self._writer.close()
        with pa.OSFile(self._path) as file:
            yield from pa.ipc.open_stream(file)
