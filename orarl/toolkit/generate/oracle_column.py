"""Copies training data to one Parquet file, with oracles filled in and everything else as it was."""

import enum
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from orarl.errors import OraRLError
from orarl.samples.host_layouts import ANNOTATION, pack, unpack
from orarl.samples.readers import read_records
from orarl.samples.records import read_object
from orarl.samples.sample import as_text, check_format, read_metadata

MARK, FORMAT = b"orarl_solutions_format", 1  # in the metadata of each file that is written here
_EXTRA_INFO, _ORACLE = "extra_info", "oracle"
_ROWS_AT_ONCE = 256  # A row group of many embedded images would overflow Arrow's 32-bit offsets.


class Place(enum.Enum):
    """Where a run looks for a sample's oracle. The values are the names that users know."""

    VERL = "extra_info.oracle"
    EASYR1 = "oracle"
    EASYR1_PREPARED = ANNOTATION  # This column packs a sample's `extra_info`.


class TrainingData:
    def __init__(self, paths: Sequence[Path], place: Place) -> None:
        """Read the files, and raise now if they cannot be written as one."""
        self.place = place
        tables = [_read_table(path) for path in paths]
        for path, table in zip(paths, tables, strict=True):
            if different := set(table.schema) ^ set(tables[0].schema):
                name = min(field.name for field in different)
                raise OraRLError(
                    f"{path} and {paths[0]} differ in the column `{name}`, so one file cannot hold both unchanged. "
                    "Run the command once for each."
                )
        self._table = pa.concat_tables(table.select(tables[0].column_names) for table in tables)
        try:
            first_row = self._fill(self._table.slice(0, 1), [None])
            pyarrow.parquet.write_table(first_row, pa.BufferOutputStream())
        except pa.ArrowException as error:
            raise OraRLError(f"{paths[0]} cannot be written as Parquet: {error}") from None
        self._schema = first_row.schema.with_metadata({**(first_row.schema.metadata or {}), MARK: str(FORMAT)})

    def write(self, out: Path, oracles: Mapping[int, str]) -> None:
        """Write all rows, with the oracles that are given by their rows' positions. `out` appears only when whole."""
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".orarl-") as folder:
            draft = Path(folder, out.name)
            with pyarrow.parquet.ParquetWriter(draft, self._schema, compression="zstd") as writer:
                for start in range(0, len(self._table), _ROWS_AT_ONCE):
                    rows = self._table.slice(start, _ROWS_AT_ONCE)
                    writer.write_table(self._fill(rows, [oracles.get(start + row) for row in range(len(rows))]))
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            draft.replace(out)

    def _fill(self, rows: pa.Table, oracles: Sequence[str | None]) -> pa.Table:
        if self.place is Place.EASYR1:
            return _with_column(rows, _ORACLE, _merge(rows[_ORACLE] if _ORACLE in rows.column_names else None, oracles))
        if self.place is Place.EASYR1_PREPARED:
            packed = [_repack(old, new) for old, new in zip(rows[ANNOTATION].to_pylist(), oracles, strict=True)]
            return _with_column(rows, ANNOTATION, pa.array(packed, rows[ANNOTATION].type))
        if _EXTRA_INFO not in rows.column_names or pa.types.is_null(rows[_EXTRA_INFO].type):
            return _with_column(rows, _EXTRA_INFO, pa.StructArray.from_arrays([_as_texts(oracles)], [_ORACLE]))
        extra_info = rows[_EXTRA_INFO].combine_chunks()
        fields = dict(zip((field.name for field in extra_info.type), extra_info.flatten(), strict=True))
        fields[_ORACLE] = _merge(fields.get(_ORACLE), oracles)
        was_null = extra_info.is_null().to_pylist()
        stays_null = pa.array([null and new is None for null, new in zip(was_null, oracles, strict=True)])
        filled = pa.StructArray.from_arrays(list(fields.values()), list(fields), mask=stays_null)
        return _with_column(rows, _EXTRA_INFO, filled)


def was_written_here(path: Path) -> bool:
    version = read_metadata(path).get(MARK)
    if version is not None:
        check_format(path, version.decode(errors="replace"), FORMAT)
    return version is not None


def _read_table(path: Path) -> pa.Table:
    if path.suffix.lower() == ".parquet":
        with pyarrow.parquet.ParquetFile(path) as file:
            return pa.Table.from_batches(file.iter_batches(_ROWS_AT_ONCE), file.schema_arrow)
    records = [read_object(record) for record in read_records(path, ())]
    columns = {}
    for name in dict.fromkeys(name for record in records for name in record):
        try:
            columns[name] = pa.array([record.get(name) for record in records], from_pandas=True)
        except (pa.ArrowException, OverflowError, UnicodeError) as error:
            raise OraRLError(
                f"{path}: Parquet cannot hold the column `{name}`, whose fields need one type in all rows: {error}"
            ) from None
    return pa.table(columns)


def _with_column(rows: pa.Table, name: str, values: pa.Array) -> pa.Table:
    if name in rows.column_names:
        return rows.set_column(rows.column_names.index(name), name, values)
    return rows.append_column(name, values)


def _merge(column: Any, oracles: Sequence[str | None]) -> pa.Array:
    """Return the new oracles, and the column's own where there is no new one."""
    if column is None:
        return _as_texts(oracles)
    is_text = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
    # A column without any text may have the type null or, from pandas, float. A run reads its values as `as_text` does.
    existing = column.to_pylist() if is_text else [as_text(value) or None for value in column.to_pylist()]
    merged = [new or old for new, old in zip(oracles, existing, strict=True)]
    return pa.array(merged, column.type) if is_text else _as_texts(merged)


def _as_texts(values: Sequence[str | None]) -> pa.Array:
    return pa.array(values, pa.string())


def _repack(annotation: str, oracle: str | None) -> str:
    unpacked = unpack(annotation)
    if oracle is None or unpacked is None:
        return annotation
    task, truth, extra_info = unpacked
    return pack(task, truth, extra_info | {_ORACLE: oracle})
