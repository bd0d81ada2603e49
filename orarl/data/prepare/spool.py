"""Usable rows on the disk, from their conversion until the selection has seen them all."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from orarl.data.prepared import SCHEMA

PLACE_COLUMNS = ["line", "place", "notes"]
_SCHEMA = pa.schema([*SCHEMA, ("line", pa.int64()), ("place", pa.string()), ("notes", pa.list_(pa.list_(pa.string())))])
_BATCH_ROWS, _BATCH_CHARACTERS = 8192, 16 << 20  # a batch is also a row group of the output


class Spool:
    def __init__(self, path: Path) -> None:
        self._path, self._size = path, 0
        self._writer = pa.ipc.new_stream(str(path), _SCHEMA, options=pa.ipc.IpcWriteOptions(compression="lz4"))
        self._rows: list[dict[str, Any]] = []

    def add(self, row: dict[str, Any]) -> None:
        """Raises a ValueError for text that is not Unicode, which JSON's escapes can spell."""
        texts = [message["content"] for message in row["prompt"]] + [row["reward_model"]["ground_truth"], row["place"]]
        texts += [value for value in row["extra_info"].values() if type(value) is str]
        texts += [image["image"] for image in row["images"]] + [video["video"] for video in row["videos"]]
        self._size += len("".join(texts).encode())
        self._rows.append(row)
        if len(self._rows) == _BATCH_ROWS or self._size > _BATCH_CHARACTERS:
            self._flush()

    def read(self) -> Iterator[pa.RecordBatch]:
        """Ends the writing."""
        self._flush()
        self._writer.close()
        with pa.OSFile(str(self._path)) as file:
            yield from pa.ipc.open_stream(file)

    def _flush(self) -> None:
        if self._rows:
            self._writer.write(pa.RecordBatch.from_struct_array(pa.array(self._rows, pa.struct(_SCHEMA))))
        self._rows, self._size = [], 0
