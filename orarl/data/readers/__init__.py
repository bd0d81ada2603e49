"""Streams the records of JSON, JSON Lines, CSV, TSV and Parquet files, each with its place in the file."""

from collections.abc import Collection, Iterator
from pathlib import Path

from orarl.data.readers.csv_files import read_csv
from orarl.data.readers.json_files import read_json
from orarl.data.readers.text_files import Progress, no_progress, unreadable
from orarl.data.records import Record
from orarl.errors import OraRLError


def read_records(path: Path, columns: Collection[str], progress: Progress = no_progress) -> Iterator[Record]:
    """Read the file as its suffix says. A table's header is recognised by having at least one of `columns`."""
    match path.suffix.lower():
        case ".jsonl" | ".ndjson" | ".json":
            return read_json(path, progress)
        case ".csv" | ".tsv":
            return read_csv(path, columns, progress)
        case ".parquet":
            return _read_parquet(path, progress)
    raise OraRLError(f"{path} must end in .jsonl, .json, .csv, .tsv or .parquet.")


def _read_parquet(path: Path, progress: Progress) -> Iterator[Record]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            number = 0
            for batch in file.iter_batches(256):
                for row in batch.to_pylist():
                    number += 1
                    yield Record(number, f"row {number}", row)
                progress(number / file.metadata.num_rows)
    except OSError as error:
        raise unreadable(path, error) from None
    except pyarrow.ArrowException as error:
        raise OraRLError(f"{path} is not a valid Parquet file: {error}") from None
