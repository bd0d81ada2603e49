"""Records from JSON, JSON Lines, CSV and Parquet files, each with its place in the file."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from orarl.data.json_rows import read_json_rows
from orarl.data.table_rows import field_name, read_csv_rows, read_parquet_rows
from orarl.data.text import Progress, Row
from orarl.errors import OraRLError, excerpt
from orarl.tasks.formats import read_annotation

Values = dict[str, Any]  # under the names that `field_name` gives, without empty cells


class Record(NamedTuple):
    where: str  # the file, and the line or row
    values: Values


def read_records(path: Path, columns: Collection[str]) -> Iterator[Record]:
    """Raises at the first row that cannot be read."""
    for row in read_rows(path, columns):
        try:
            values = read_values(row)
        except OraRLError as error:
            raise OraRLError(f"{path}, {row.place}: {error}.") from None
        yield Record(f"{path}, {row.place}", values)


def read_rows(path: Path, columns: Collection[str], progress: Progress | None = None) -> Iterator[Row]:
    """`columns` mark a table's header: it has at least one of them."""
    match path.suffix.lower():
        case ".jsonl" | ".ndjson" | ".json":
            return read_json_rows(path, progress)
        case ".csv" | ".tsv":
            return read_csv_rows(path, columns, progress)
        case ".parquet":
            return read_parquet_rows(path, progress)
    raise OraRLError(f"{path} must end in .jsonl, .json, .csv, .tsv or .parquet.")


def read_values(row: Row) -> Values:
    if row.error:
        raise OraRLError(row.error)
    if not isinstance(row.value, dict):
        raise OraRLError(f"it must hold an object with named fields, not {excerpt(row.value)}")
    values = {}
    for name, value in row.value.items():
        if value is not None and value != "" and value == value:  # pandas writes NaN into empty cells
            if (key := field_name(name)) in values:
                raise OraRLError(f"it has two fields named {key}")
            values[key] = value
    return values


def as_list(value: Any) -> list[Any]:
    """A table's cell holds a list as text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = read_annotation(value)
    return value if isinstance(value, list) else [value]
