"""What a layout consists of."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from orarl.data.readers import read_records
from orarl.data.readers.text_files import Progress
from orarl.data.record_fields import ANSWER_FIELDS, QUESTION_FIELDS
from orarl.data.records import Record, Values, field_name
from orarl.data.sources import Source


def read_table(source: Source, progress: Progress | None) -> Iterator[Record]:
    """Any of the four kinds of file. JSON may also wrap its records in one object, as in {"data": [...]}."""
    columns = (*QUESTION_FIELDS, *ANSWER_FIELDS, *map(field_name, source.field.values()))
    for row in read_records(source.input, columns, progress):
        if row.line == 1 and isinstance(row.value, dict) and not set(map(field_name, row.value)) & set(columns):
            lists = [(k, v) for k, v in row.value.items() if isinstance(v, list) and v and isinstance(v[0], dict)]
            if len(lists) == 1:
                [(name, items)] = lists
                yield from (Record(1, f"item {number} of `{name}`", item) for number, item in enumerate(items, 1))
                continue
        yield row


@dataclass(frozen=True)
class Layout:
    read: Callable[[Source, Progress | None], Iterator[Record]] = read_table
    convert: Callable[[Values], Values] = lambda values: values  # a ValueError leaves the row out
    task: str | None = None
    marks: frozenset[str] = frozenset()  # the fields by which a table is recognised
    names_media_by_id: bool = False
    has_frames: bool = False  # its images are a video's
