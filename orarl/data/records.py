"""Records from JSON, JSON Lines, CSV and Parquet files, each with its place in the file."""

import csv
import io
import itertools
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orarl.errors import OraRLError, excerpt

_HEADER_WITHIN = 20  # rows, for a title above it
_SPACE = re.compile(r"[\s\ufeff]*")  # files joined with `cat` keep their byte order marks


@dataclass(frozen=True)
class Record:
    where: str  # the file, and the line or row
    values: dict[str, Any]  # under lower-case names, without empty cells


def read_records(path: Path, columns: Collection[str]) -> Iterator[Record]:
    """`columns` mark a table's header: it has at least one of them."""
    suffix = path.suffix.lower()
    if suffix not in (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"):
        raise OraRLError(f"{path} must end in .jsonl, .json, .csv, .tsv or .parquet.")
    try:
        if suffix == ".parquet":
            rows = _parquet_rows(path)
        else:
            text = decode(path)
            rows = _table_rows(path, text, columns) if suffix in (".csv", ".tsv") else _json_rows(path, text)
        for place, row in rows:
            yield _as_record(f"{path}, {place}", row)
    except OSError as error:
        raise OraRLError(f"Cannot read {path}: {error.strerror or error}.") from None


def decode(path: Path) -> str:
    content = path.read_bytes()
    encoding = json.detect_encoding(content)
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise OraRLError(f"{path}, line {line} is not valid {encoding}. Save the file as UTF-8.") from None


def _as_record(where: str, row: Any) -> Record:
    if not isinstance(row, dict):
        raise OraRLError(f"{where} must hold an object with named fields, not {excerpt(row)}.")
    values = {}
    for name, value in row.items():
        if value is not None and value != "" and value == value:  # pandas writes NaN into empty cells
            if (key := name.strip().lower()) in values:
                raise OraRLError(f"{where} has two fields named {key}.")
            values[key] = value
    return Record(where, values)


def _json_rows(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Objects one after another, on a line each or indented, or arrays of them."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        line, start = line + text.count("\n", start, space.end()), space.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            lines = f"line {line}" if error.lineno == line else f"lines {line} to {error.lineno}"
            raise OraRLError(f"{path}, {lines}: this is not valid JSON ({error.msg}).") from None
        if isinstance(value, list):
            yield from ((f"item {number} of the array on line {line}", row) for number, row in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _table_rows(path: Path, text: str, columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    for delimiter in ",;\t":
        rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        first = itertools.islice(rows, _HEADER_WITHIN)
        if header := next((row for row in first if any(_column_name(cell) in columns for cell in row)), None):
            break
    else:
        raise OraRLError(f"{path} has no header with a column named {' or '.join(columns)}.")
    names = [_column_name(cell) for cell in header]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise OraRLError(f"{path} has two columns named {twice[0]}.")

    line, is_spaced = rows.line_num, any(name.startswith(" ") for name in header[1:])  # as in `prompt, response`
    rows = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    try:
        for row in rows:
            if rows.line_num > line:
                if any(cell.strip() for cell in row[len(names) :]):
                    raise OraRLError(f"{path}, line {line + 1} has more cells than the header. Quote its text.")
                if any(cell.strip() for cell in row):
                    yield f"line {line + 1}", {name: cell for name, cell in zip(names, row, strict=False) if name}
                line = rows.line_num
    except csv.Error as error:
        raise OraRLError(f"{path}, line {line + 1} is not valid CSV: {error}.") from None


def _column_name(cell: str) -> str:
    return cell.strip().strip('"').lower()  # after a space, the reader leaves a cell's quotes on


def _parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet

    try:
        rows = (row for batch in pyarrow.parquet.ParquetFile(path).iter_batches(1024) for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowInvalid as error:
        raise OraRLError(f"{path} is not a valid Parquet file: {error}") from None
