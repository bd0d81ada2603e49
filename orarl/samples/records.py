"""A record is one entry of a user's file: a line of JSON, an item of an array, or a row of a table."""

import functools
from typing import Any, NamedTuple

from orarl.errors import OraRLError, excerpt
from orarl.tasks.annotations import read_annotation

Values = dict[str, Any]  # a record's fields under the names that `field_name` gives, without empty cells


class Record(NamedTuple):
    line: int  # in Parquet, the row's number
    place: str  # how a message names it within its file, such as "line 10, item 2"
    value: Any
    error: str = ""  # why this record cannot be read, where the rest of the file can


class LeftOut(OraRLError):
    """Leaves a record out, as `kind`. Any other ValueError leaves it out as `unreadable`."""

    def __init__(self, kind: str, reason: str) -> None:
        super().__init__(reason)
        self.kind = kind


@functools.lru_cache(4096)
def field_name(name: str) -> str:
    """Return `problem_type` for `Problem Type`."""
    return "_".join(name.lower().replace('"', "").split())


def read_object(record: Record) -> dict[str, Any]:
    """Return the record's fields as the file has them, or raise if it has none."""
    if record.error:
        raise OraRLError(record.error)
    if not isinstance(record.value, dict):
        raise OraRLError(f"it must hold an object with named fields, not {excerpt(record.value)}")
    return record.value


def read_values(record: Record) -> Values:
    values = {}
    for name, value in read_object(record).items():
        if not is_empty(value):
            if (key := field_name(name)) in values:
                raise OraRLError(f"it has two fields named {key}")
            values[key] = value
    return values


def is_empty(value: Any) -> bool:
    return value is None or value == "" or value != value  # pandas writes NaN into empty cells.


def as_list(value: Any) -> list[Any]:
    """Return a list for a list, for a single value, and for a table's cell that spells a list as text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = read_annotation(value)
    return value if isinstance(value, list) else [value]
