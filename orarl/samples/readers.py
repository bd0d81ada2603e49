"""Streams the records of a file or of a data set of `datasets`, each with its place.

The standard library parses JSON, JSON Lines, CSV and TSV, which may be compressed. Arrow's readers refuse a field that
is a letter in one record and a span in the next, and take the rest of a table for one cell after an unclosed quote.
"""

import contextlib
import csv
import io
import itertools
import json
import lzma
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO, TypeVar

import pyarrow as pa
import pyarrow.parquet
from tqdm import tqdm

from orarl.errors import OraRLError, excerpt, import_extra
from orarl.samples.records import Record, field_name
from orarl.tasks.annotations import MAX_DEPTH, MAX_ITEMS, count_items, is_deeper_than

Result = TypeVar("Result")
TABLES = (".csv", ".tsv")
_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".txt", ".yaml", ".p", *TABLES)
MAX_RECORD, _MAX_COLUMNS = 64 << 20, 10_000  # A record's limit is in characters.
CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4", ".xz": None}
PROGRESS_BAR: dict[str, Any] = {"delay": 2, "mininterval": 0.1 if os.isatty(2) else 10}

_HEADER_WITHIN = 20  # lines, which leaves room for a title above it
_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # Files joined with `cat` keep their byte order marks.
_TOTAL = re.compile(r"(?:(?:grand |sub)?total[es]?|sum|summe|gesamt|average|mean|合计|总计):?\0[-+0-9.,%\s\0]+", re.I)


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a file in UTF-8, UTF-16 or UTF-32. Other encodings are refused, because they can only be guessed."""
    suffix = path.suffix.lower()
    try:
        with lzma.open(path) if suffix == ".xz" else pa.input_stream(path.open("rb"), CODECS.get(suffix)) as stream:
            content = io.BufferedReader(stream)
            yield io.TextIOWrapper(content, json.detect_encoding(content.peek(4)[:4]))
    except UnicodeDecodeError as error:
        near = excerpt(error.object[max(error.start - 30, 0) : error.end + 10])
        raise OraRLError(f"{path} is not valid {error.encoding}, near {near}. Save the file as UTF-8.") from None
    except (OSError, EOFError, lzma.LZMAError) as error:
        raise unreadable(path, error) from None


def unreadable(path: Path, error: Exception) -> OraRLError:
    return OraRLError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.")


def read_lines(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        lines = tqdm(iter(lambda: file.readline(MAX_RECORD + 1), ""), path.name, unit=" lines", **PROGRESS_BAR)
        for number, line in enumerate(lines, 1):
            if len(line) > MAX_RECORD:
                raise OraRLError(f"{path}, line {number}: a record may have at most {MAX_RECORD:,} characters.")
            yield line


def read_json_lines(path: Path) -> Iterator[Record]:
    """Yield a broken line as a record with an error, since the other lines can still be read."""
    for number, line in enumerate(read_lines(path), 1):
        if start := _NOT_SPACE.search(line):
            _check_size(path, f"line {number}", line)
            try:
                yield from _as_records(path, json.loads(line[start.start() :]), number, line)
            except RecursionError:
                raise OraRLError(f"{path}, line {number}: JSON may be nested at most {MAX_DEPTH} deep.") from None
            except json.JSONDecodeError as error:
                yield Record(number, f"line {number}", None, f"this is not valid JSON ({error.msg})")


def read_json(path: Path) -> Iterator[Record]:
    """Read the whole file, which holds an array of records, or one object after another."""
    with open_text(path) as file:
        text = file.read()
    end, line = 0, 1
    while found := _NOT_SPACE.search(text, end):
        line += text.count("\n", end, start := found.start())
        try:
            value, end = json.JSONDecoder().raw_decode(text, start)
        except RecursionError:
            raise OraRLError(f"{path}, line {line}: JSON may be nested at most {MAX_DEPTH} deep.") from None
        except ValueError as error:
            raise OraRLError(f"{path} is not valid JSON: {error}.") from None
        yield from _as_records(path, value, line, text[start:end])
        line += text.count("\n", start, end)


def _as_records(path: Path, value: Any, line: int, text: str) -> Iterator[Record]:
    is_array, may_be_deep = isinstance(value, list), text.count("[") + text.count("{") > MAX_DEPTH
    for number, item in enumerate(value if is_array else [value], 1):
        place = f"item {number} of the array on line {line}" if is_array else f"line {line}"
        if may_be_deep and is_deeper_than(MAX_DEPTH, item):
            raise OraRLError(f"{path}, {place}: JSON may be nested at most {MAX_DEPTH} deep.")
        if len(text) > MAX_ITEMS:
            _check_size(path, place, json.dumps(item, ensure_ascii=False) if is_array else text)
        yield Record(line, place, item)


def _check_size(path: Path, place: str, text: str) -> None:
    if len(text) > MAX_RECORD or (len(text) > MAX_ITEMS and count_items(text) > MAX_ITEMS):
        limits = f"{MAX_RECORD:,} characters, and at most {MAX_ITEMS:,} commas and brackets"
        raise OraRLError(f"{path}, {place}: a record may have at most {limits}.")


def read_table(path: Path, columns: Collection[str]) -> Iterator[Record]:
    header_line, delimiter, header = find_header(path, columns)
    names = [cell.strip(' "') for cell in header]
    if twice := [name for name, count in Counter(map(field_name, names)).items() if name and count > 1]:
        raise OraRLError(f"{path} has two columns named {twice[0]}.")
    lines, line = itertools.islice(read_lines(path), header_line, None), header_line + 1
    is_spaced = any(cell.startswith(" ") for cell in header[1:])  # as in `prompt, response`
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    try:
        for row in rows:
            filled = "\0".join(filter(None, map(str.strip, row)))
            if any(map(str.strip, row[len(names) :])):
                yield Record(line, f"line {line}", None, "it has more cells than the header. Quote its text")
            elif _TOTAL.fullmatch(filled):
                yield Record(line, f"line {line}", None, f"{excerpt(row)} is a spreadsheet's row of totals")
            elif filled and row != header:  # Files joined with `cat` repeat the header.
                cells = itertools.zip_longest(names, row, fillvalue="")
                yield Record(line, f"line {line}", {name: cell for name, cell in cells if name})
            line = header_line + rows.line_num + 1
    except csv.Error as error:
        fix = "Put a cell that has a quotation mark in quotes, and double that mark"
        raise OraRLError(f"{path}, line {line} is not valid CSV: {error}. {fix}.") from None


def find_header(path: Path, columns: Collection[str]) -> tuple[int, str, list[str]]:
    """Return the line, the delimiter and the cells of the first row that names the most of `columns`.

    The title `Query;;` names a column too, so a row with several cells is preferred: `Video;Query;Start`.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    lines, rows = list(itertools.islice(read_lines(path), _HEADER_WITHIN)), []
    for delimiter in ",;\t":
        reader = csv.reader(lines, delimiter=delimiter)
        for row in reader:
            known = {field_name(cell) for cell in row[: _MAX_COLUMNS + 1] if len(cell) < 100}.intersection(columns)
            rows.append(((len(known), len(row) - row.count("") > 1, -reader.line_num, len(row)), delimiter, row))
    (_, _, line, width), delimiter, header = max(rows, key=lambda row: row[0], default=((0, 0, 0, 0), ",", []))
    if width > _MAX_COLUMNS:
        raise OraRLError(f"{path}, line {-line}: a table may have at most {_MAX_COLUMNS:,} columns.")
    return -line, delimiter, header


def read_records(path: Path, columns: Collection[str]) -> Iterator[Record]:
    """Read the file as its suffix says. A table's header is the row that names the most of `columns`."""
    readers = {".jsonl": read_json_lines, ".ndjson": read_json_lines, ".json": read_json, ".parquet": _read_parquet}
    if (suffix := find_suffix(path)) not in (*readers, *TABLES):
        raise OraRLError(f"{path} must end in .jsonl, .json, .csv, .tsv or .parquet, before any {', '.join(CODECS)}.")
    return read_table(path, columns) if suffix in TABLES else readers[suffix](path)


def find_suffix(path: Path) -> str:
    """Return `.csv` for `a.csv` and for `a.CSV.gz`."""
    return Path(path.stem if path.suffix.lower() in CODECS else path).suffix.lower()


def read_each(path: Path, columns: Collection[str], read: Callable[[str, Record], Result]) -> Iterator[Result]:
    """Yield what `read` makes of each record's place and the record. The first error stops, and names that place."""
    for record in read_records(path, columns):
        where = f"{path}, {record.place}"
        try:
            yield read(where, record)
        except OraRLError as error:
            raise OraRLError(f"{where}: {str(error).rstrip('.')}.") from None


def is_on_the_hub(path: Path) -> bool:
    """Return whether this is a name such as `openai/gsm8k`, and not a file's path with a mistake in it."""
    is_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(path)) and find_suffix(path) not in _SUFFIXES
    return bool(is_name) and not os.path.exists(path.parent)


def read_data_set(path: Path, subset: str | None) -> Iterator[Record]:
    """Yield the records of all splits of a folder or of a data set on the Hub. Each has its `split`."""
    datasets = import_extra("datasets", "datasets", "Reading a folder or a data set on the Hub")
    is_saved = (path / "state.json").exists() or (path / "dataset_dict.json").exists()
    try:
        loaded = datasets.load_from_disk(str(path)) if is_saved else datasets.load_dataset(str(path), subset)
    except Exception as error:  # Its builders and its client raise many kinds of error.
        raise OraRLError(f"Cannot load the data set {path}: {error.__cause__ or error}") from None
    splits = loaded if isinstance(loaded, dict) else {str(loaded.split or "train").partition("[")[0]: loaded}
    for split, rows in splits.items():
        batches = rows.with_format("arrow").iter(256)
        for number, row in _read_rows(batches, rows.features.arrow_schema, split, len(rows)):
            named = {} if list(splits) == ["train"] or (split == "train" and row.get("split")) else {"split": split}
            yield Record(number, f"{split}, row {number}", row | named)


def _read_parquet(path: Path) -> Iterator[Record]:
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            for number, row in _read_rows(file.iter_batches(256), file.schema_arrow, path.name, file.metadata.num_rows):
                yield Record(number, f"row {number}", row)
    except OSError as error:
        raise unreadable(path, error) from None
    except pyarrow.ArrowException as error:
        raise OraRLError(f"{path} is not a valid Parquet file: {error}") from None


def _read_rows(batches: Iterable[Any], schema: Any, name: str, total: int) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the numbered rows. `datasets` stores a class as a number, which is given its name here."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    classes = {key: dict(enumerate(kind["names"])) for key, kind in features.items() if _is_class(kind)}
    rows = (row for batch in batches for row in batch.to_pylist())
    for number, row in enumerate(tqdm(rows, name, total, **PROGRESS_BAR), 1):
        yield number, row | {key: names.get(row[key]) for key, names in classes.items() if key in row}


def _is_class(feature: Any) -> bool:
    return isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
