"""Reads one source's records as far as their questions and media, which is all that a benchmark needs."""

import itertools
from collections.abc import Iterator

from orarl.data.layouts.detection import LAYOUTS, detect_layout
from orarl.data.media import MediaFinder, file_digest
from orarl.data.record_fields import ANSWER_FIELDS, IMAGE_FIELDS, QUESTION_FIELDS, VIDEO_FIELDS, Question, read_question
from orarl.data.records import Record, Values, field_name, read_values
from orarl.data.schema import NUMBER_FIELDS, TEXT_FIELDS
from orarl.data.sources import NeedsSetting, Source
from orarl.errors import OraRLError, suggest

_SYNONYMS = QUESTION_FIELDS, ANSWER_FIELDS, IMAGE_FIELDS, VIDEO_FIELDS
_FIELDS = {name for names in _SYNONYMS for name in names} | {*TEXT_FIELDS, *NUMBER_FIELDS}
_FIELDS |= {"task", "options", "source", "split", "width", "height", "start", "end", "x1", "y1", "x2", "y2", *"xywh"}
_FIRST_RECORDS = 100
_GO_ON = "To go on without it, add --missing-media keep, or --missing-media drop to leave out such rows."


class LeftOut(OraRLError):
    """Leaves a record out, as `kind`. Any other ValueError leaves it out as `unreadable`."""

    def __init__(self, kind: str, reason: str) -> None:
        super().__init__(reason)
        self.kind = kind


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
        box_sides = {self._fields.get("w"), self._fields.get("h")} & {"width", "height"}
        self._hidden = (synonyms - {"solution"}) | self._fields.keys() | box_sides

    def records(self) -> Iterator[Record]:
        unseen = set(self._fields.values())
        for record in self.layout.read(self.source):
            if unseen:
                unseen -= _columns(record)
            yield record
        if unseen:
            raise OraRLError(f"--field names the column {min(unseen)}, which no row of {self.source.input} has.")

    def fields_in_first_records(self) -> dict[str, str]:
        records = itertools.islice(self.layout.read(self.source), _FIRST_RECORDS)
        columns = {name for record in records for name in _columns(record)}
        return {ours: theirs for ours, theirs in self._fields.items() if theirs in columns}

    def read(self, record: Record) -> tuple[Values, Question]:
        values = read_values(record)
        if self._fields:
            named = {ours: values[theirs] for ours, theirs in self._fields.items() if theirs in values}
            values = {name: value for name, value in values.items() if name not in self._hidden} | named
        split = str(values.get("split"))
        if self.source.split is not None and split.lower() != self.source.split.lower():
            raise LeftOut("other_split", f"its split is {split}, not {self.source.split}")
        values = self.layout.convert(values)
        question = read_question(values, self._finder, self.source.task or self.layout.task)
        for media in question.media:
            if media.is_missing:
                self.handle_missing_media(f"there is no file {media}", "Name the media's folder with --media-root.")
        return values, question

    def handle_missing_media(self, reason: str, fix: str) -> None:
        if self.source.missing_media == "stop":
            raise NeedsSetting(f"{reason}. {fix} {_GO_ON}")
        if self.source.missing_media == "drop":
            raise LeftOut("missing_media", reason)

    def describe(self) -> dict[str, object]:
        """Return the source's settings and checksum for the manifest."""
        checksum = file_digest(self.source.input) if self.source.input.is_file() else None
        return vars(self.source) | {"layout": self.layout_name, "sha256": checksum}


def _columns(record: Record) -> set[str]:
    return set(map(field_name, record.value)) if isinstance(record.value, dict) else set()
