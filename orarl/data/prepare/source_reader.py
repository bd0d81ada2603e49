"""Reads one source's records as far as their questions and media, which is all that a benchmark needs."""

import contextlib
import functools
import itertools
from collections.abc import Iterator

from orarl.data import clips
from orarl.data.decimal_marks import DecimalMarks
from orarl.data.dialogues import find_questions, read_turns
from orarl.data.layouts import tables
from orarl.data.layouts.detection import LAYOUTS, detect_layout
from orarl.data.media import MediaFinder, file_digest
from orarl.data.record_fields import (
    ANSWER_FIELDS,
    DIALOGUE_FIELDS,
    IMAGE_FIELDS,
    QUESTION_FIELDS,
    QUESTION_NUMBER,
    VIDEO_FIELDS,
    Question,
    find_annotation_fields,
    first_of,
    is_dialogue,
    read_question,
)
from orarl.data.records import LeftOut, Record, Values, field_name, read_values
from orarl.data.schema import NUMBER_FIELDS, TEXT_FIELDS
from orarl.data.sources import Source
from orarl.errors import NeedsSetting, OraRLError, suggest

_SYNONYMS = QUESTION_FIELDS, ANSWER_FIELDS, IMAGE_FIELDS, VIDEO_FIELDS
_NUMBERS = {*NUMBER_FIELDS, clips.START, clips.END, "width", "height", "start", "end", "x1", "y1", "x2", "y2", *"xywh"}
_FIELDS = {name for names in _SYNONYMS for name in names} | {*TEXT_FIELDS, *_NUMBERS}
_FIELDS |= {"task", "options", "source", "split", "body", "system"}
_NUMBERS |= {"start_time", "end_time", "clip_start", "clip_end", "duration"}
_FIRST_RECORDS = 100
_GO_ON = "To go on without it, add --missing-media keep, or --missing-media drop to leave out such rows."


class SourceReader:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.layout_name = detect_layout(source)
        self.layout = LAYOUTS[self.layout_name]
        self._finder = MediaFinder(source.root, self.layout.media_by_id)
        self._fields = {field_name(ours): field_name(theirs) for ours, theirs in source.field.items()}
        if unknown := sorted(self._fields.keys() - _FIELDS):
            raise OraRLError(f"--field cannot set {unknown[0]}. {suggest(unknown[0], _FIELDS)}")
        # With --field question=caption, a column `problem` must not win. With w=width, `width` is not the image's.
        synonyms = {name for names in _SYNONYMS if self._fields.keys() & names for name in names}
        theirs = set(self._fields.values())
        self._ignored = set(map(field_name, source.ignore))
        self._hidden = (synonyms - {"solution"}) | self._fields.keys() | self._ignored
        self._hidden |= {self._fields.get("w", ""), self._fields.get("h", "")} & {"width", "height"}
        self._hidden |= theirs & {"start", "end", "start_time", "end_time", "context", "passage"}
        selecting = ["split"] if source.split else []
        self.read_otherwise = frozenset({*theirs, *self.layout.columns, *self.layout.also_reads, *selecting})
        self.hidden_columns: set[str] = set()  # those that the file has, and that the settings leave unread
        numbers = {self._fields.get(name, name) for name in (*_NUMBERS, *ANSWER_FIELDS)}
        self.marks = DecimalMarks(source.input, tables.list_header(source), numbers, source.decimal_mark)
        self._seen: set[str] = set()  # the names of all columns
        self._may_hold_dialogue = functools.lru_cache(1024)(self._inspect_fields)

    def records(self) -> Iterator[Record]:
        """Yield the records. A dialogue that holds its own answers gives one for each question."""
        for record in self.layout.read(self.source):
            if isinstance(record.value, dict) and self._may_hold_dialogue(tuple(record.value)):
                yield from self._split_dialogue(record)
            else:
                yield record
        self.hidden_columns = (self._seen & self._hidden) - self.read_otherwise
        for flag, names in (("--field", set(self._fields.values())), ("--ignore", self._ignored)):
            if unseen := names - self._seen:
                raise OraRLError(f"{flag} names the column {min(unseen)}, which no row of {self.source.input} has.")

    def fields_in_first_records(self) -> dict[str, str]:
        records = itertools.islice(self.layout.read(self.source), _FIRST_RECORDS)
        objects = (record.value for record in records if isinstance(record.value, dict))
        columns = {field_name(name) for fields in objects for name in fields}
        return {ours: theirs for ours, theirs in self._fields.items() if theirs in columns}

    def read(self, record: Record) -> tuple[Values, Question]:
        values = self._rename(read_values(record))
        if self.source.split is not None and (split := str(values.get("split"))).lower() != self.source.split.lower():
            raise LeftOut("other_split", f"its split is {split}, not {self.source.split}")
        values = self.layout.convert(values)
        question = read_question(values, self._finder, self.source.task or self.layout.task)
        for media in question.media:
            if media.is_missing:
                self.handle_missing_media(f"there is no file {media}", "Name the media's folder with --media-root.")
        return values, question

    def respell_numbers(self, values: Values, family: str, question: Question) -> Values:
        """Return the values with a decimal point in each cell that holds one number."""
        is_one_number = family in ("math", "spatial_intelligence") and not question.options
        answer = first_of(values, ANSWER_FIELDS) if is_one_number else None
        return values | {
            name: self.marks.respell(value, may_be_list=name == answer and family == "math")
            for name, value in values.items()
            if name in _NUMBERS or name == answer
        }

    def handle_missing_media(self, reason: str, fix: str) -> None:
        if self.source.missing_media == "stop":
            raise NeedsSetting(f"{reason}. {fix} {_GO_ON}")
        if self.source.missing_media == "drop":
            raise LeftOut("missing_media", reason)

    def describe(self) -> dict[str, object]:
        """Return the source's settings and checksum for the manifest."""
        checksum = file_digest(self.source.input) if self.source.input.is_file() else None
        return vars(self.source) | {"layout": self.layout_name, "sha256": checksum}

    def _rename(self, values: Values) -> Values:
        if not self._hidden:
            return values
        named = {ours: values[theirs] for ours, theirs in self._fields.items() if theirs in values}
        return {name: value for name, value in values.items() if name not in self._hidden} | named

    def _inspect_fields(self, names: tuple[str, ...]) -> bool:
        """Note a record's fields, and return whether it may hold a dialogue. Most records have the same fields."""
        self._seen.update(map(field_name, names))
        fields = self._rename(dict.fromkeys(map(field_name, names)))
        has_answer_field = bool(find_annotation_fields(fields, has_reply=False)) or self.layout_name != "records"
        return not has_answer_field or first_of(fields, DIALOGUE_FIELDS) is not None

    def _split_dialogue(self, record: Record) -> Iterator[Record]:
        """Yield a record for each question. With an answer in a field of its own, only the last question is asked."""
        count = 1
        with contextlib.suppress(OraRLError):  # Converting the record gives the error again, and lists it.
            values = self._rename(read_values(record))
            name = first_of(values, QUESTION_FIELDS)
            if name and is_dialogue(name, values[name]):
                count = 1 if first_of(values, ANSWER_FIELDS) else len(find_questions(read_turns(values[name])))
        if count < 2:
            yield record
            return
        for number in range(1, count + 1):
            yield Record(record.line, f"{record.place}, question {number}", record.value | {QUESTION_NUMBER: number})
