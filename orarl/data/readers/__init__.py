"""Streams the records of JSON, JSON Lines, CSV, TSV and Parquet files, each with its place in the file."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TypeVar

import pyarrow.parquet
from tqdm import tqdm

from orarl.data.readers.csv_files import read_csv
from orarl.data.readers.json_files import read_json
from orarl.data.readers.text_files import PROGRESS_BAR, unreadable
from orarl.data.records import Record
from orarl.errors import OraRLError

Result = TypeVar("Result")


def read_records(path: Path, columns: Collection[str]) -> Iterator[Record]:
    """Read the file as its suffix says. A table's header is recognised by having at least one of `columns`."""
    match path.suffix.lower():
        case ".jsonl" | ".ndjson" | ".json":
            return read_json(path)
        case ".csv" | ".tsv":
            return read_csv(path, columns)
        case ".parquet":
            return _read_parquet(path)
    raise OraRLError(f"{path} must end in .jsonl, .json, .csv, .tsv or .parquet.")


def is_table(path: Path) -> bool:
    """Return whether the file holds its values as text, in the spelling of some locale."""
    return path.suffix.lower() in (".csv", ".tsv")


def read_each(path: Path, columns: Collection[str], read: Callable[[str, Record], Result]) -> Iterator[Result]:
    """Yield what `read` makes of each record's place and the record. The first error stops, and names that place."""
    for record in read_records(path, columns):
        where = f"{path}, {record.place}"
        try:
            yield read(where, record)
        except OraRLError as error:
            raise OraRLError(f"{where}: {str(error).rstrip('.')}.") from None


def _read_parquet(path: Path) -> Iterator[Record]:
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
            for number, row in enumerate(tqdm(rows, path.name, file.metadata.num_rows, **PROGRESS_BAR), 1):
                yield Record(number, f"row {number}", row)
    except OSError as error:
        raise unreadable(path, error) from None
    except pyarrow.ArrowException as error:
        raise OraRLError(f"{path} is not a valid Parquet file: {error}") from None
