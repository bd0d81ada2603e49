"""Streams the records of a file or of a data set of `datasets`, each with its place."""

import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import pyarrow.parquet
from tqdm import tqdm

from orarl.data.readers.text_files import CODECS, PROGRESS_BAR, read_json, read_json_lines, read_table, unreadable
from orarl.data.records import Record
from orarl.errors import OraRLError, import_extra

Result = TypeVar("Result")
TABLES = (".csv", ".tsv")
_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".txt", ".yaml", ".p", *TABLES)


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
