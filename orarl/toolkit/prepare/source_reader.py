"""Reads one source's records as far as their questions and media, and works out which of their fields are read."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

from orarl.errors import NeedsSetting, OraRLError, suggest
from orarl.samples import record_fields as names
from orarl.samples.dialogues import find_questions, read_turns
from orarl.samples.media import WINDOW_NAMES, MediaFinder, file_digest, suggests_a_window
from orarl.samples.record_fields import (
    ANSWER_FIELDS,
    IMAGE_FIELDS,
    OPTION_FIELDS,
    QUESTION_FIELDS,
    QUESTION_NUMBER,
    VIDEO_FIELDS,
    Question,
    first_of,
)
from orarl.samples.records import LeftOut, Record, Values, field_name, read_values
from orarl.samples.sample import FORMAT_KEY, NUMBER_FIELDS, TEXT_FIELDS
from orarl.samples.stated_fields import StatedFields, has_path, list_fields
from orarl.tasks.annotations import is_placeholder
from orarl.tasks.registry import FAMILY_FIELDS
from orarl.toolkit.decimal_marks import DecimalMarks
from orarl.toolkit.overlap import is_for_evaluation
from orarl.toolkit.prepare.layouts import LAYOUTS, detect_layout, read_table
from orarl.toolkit.prepare.sources import ALL_SPLITS, Source

_SPREAD = {name for columns in names.ANSWER_COLUMNS for name in columns}
_SYNONYMS = QUESTION_FIELDS, names.FINAL_FIELDS, names.IMAGE_FIELDS, names.VIDEO_FIELDS, ("options", "choices")
_NUMBERS = {*NUMBER_FIELDS, *_SPREAD, *sum(WINDOW_NAMES, ()), "width", "height", "duration"}
_FIELDS = {*sum(_SYNONYMS, ()), *TEXT_FIELDS, *_NUMBERS, "task", "source", "split", "body", "system", "group"}
_GO_ON = "To go on without it, add --missing-media keep, or --missing-media drop to leave out such rows."
_ALWAYS_READ = {*TEXT_FIELDS, *NUMBER_FIELDS, *FAMILY_FIELDS, *names.BODY_FIELDS, "source", "system", "split"}
_ALWAYS_READ |= {FORMAT_KEY, names.QUESTION_NUMBER, "objects", "width", "height"}


class SourceReader:
    def __init__(self, source: Source) -> None:
        self.source = source
        templates = {"question": source.template, "system": source.system}
        self._own = own = StatedFields(source.field, templates)
        if unknown := sorted(own.names - _FIELDS):
            raise OraRLError(f"--field cannot set {unknown[0]}. {suggest(unknown[0], _FIELDS)}")
        self._header = {*QUESTION_FIELDS, *ANSWER_FIELDS, "sentence", *own.columns}
        self.layout_name = detect_layout(source, self._header)
        self.layout = LAYOUTS[self.layout_name]
        self._finder = MediaFinder(source.root, self.layout.media_by_id)
        # With --field question=caption, a column `problem` must not win. With w=width, `width` is not the image's.
        self._hidden = {name for group in _SYNONYMS if own.names.intersection(group) for name in group}
        self._hidden |= {*own.names, *map(field_name, source.ignore), *(ANSWER_FIELDS if own.names & _SPREAD else ())}
        self._hidden |= {field_name(own.paths.get(side, "")) for side in "wh"} & {"width", "height"}
        self._hidden |= own.columns & {*_SPREAD, *names.BODY_FIELDS}
        self.has_template = "question" in own.variables
        self._hidden |= {*names.BODY_FIELDS} if self.has_template else set()
        shown = set(map(field_name, own.variables.get("question", ())))
        self._shows_options = bool(shown & {*OPTION_FIELDS, own.paths.get("options", "").partition(".")[0].lower()})
        usual = {ours: theirs for ours, theirs in self.layout.fields.items() if ours not in self._hidden}
        self.stated = StatedFields(usual | source.field, templates)
        self.read_otherwise = frozenset({*self.stated.columns, *self.layout.columns, *self.layout.also_reads})
        self.hidden_columns: set[str] = set()  # those that the file has, and that the settings leave unread
        numbers = {field_name(self.stated.paths.get(name, name)) for name in (*_NUMBERS, *ANSWER_FIELDS)}
        self.marks = DecimalMarks(source.input, self._header, numbers, source.decimal_mark)
        self._may_hold_dialogue = functools.lru_cache(1024)(self._inspect_fields)

    def read_raw(self) -> Iterator[Record]:
        return self.layout.read(self.source) if self.layout.read else read_table(self.source, self._header)

    def records(self) -> Iterator[Record]:
        """Yield the records. A dialogue that holds its own answers gives one for each question."""
        unseen = {*self._own.wanted, *self.source.ignore}
        example: Values = {}  # If no record can be read, that is the cause, and not the name.
        for record in self.read_raw():
            example = record.value if isinstance(record.value, dict) else example
            unseen = {path for path in unseen if not has_path(record.value, path)} if unseen else unseen
            if isinstance(record.value, dict) and self._may_hold_dialogue(tuple(record.value)):
                yield from self._split_dialogue(record)
            else:
                yield record
        if unseen and example:
            flag = "--ignore" if min(unseen) in self.source.ignore else "--field or a template"
            lacking = f"which no row of {self.source.input} has. {list_fields(example)}"
            raise OraRLError(f"{flag} names the column {min(unseen)}, {lacking}.")

    def _read_fields(self, record: Record) -> Values:
        """Return the record's fields under our names. What the user states wins over the layout and the usual names."""
        values = self.layout.convert(read_values(record))
        if not (self._hidden or self.stated.names):
            return values
        hidden = self._hidden | self.stated.names
        return {name: value for name, value in values.items() if name not in hidden} | self.stated.read(record.value)

    def read(self, record: Record, is_trained: bool = True) -> tuple[Values, Question]:
        values, wanted = self._read_fields(record), (self.source.split or "").lower()
        if (split := str(values.get("split"))).lower() != wanted and wanted not in ("", ALL_SPLITS):
            raise LeftOut("other_split", f"its split is {split}, not {self.source.split}")
        if is_trained and not wanted and is_for_evaluation(split):
            raise LeftOut("other_split", f"its split is {split}. To prepare that split, add --split {split}")
        question = names.read_question(values, self._finder, self.source.task or self.layout.task, self._shows_options)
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

    def _inspect_fields(self, columns: tuple[str, ...]) -> bool:
        """Note a record's fields, and return whether it may hold a dialogue. Most records have the same fields."""
        self.hidden_columns |= (set(map(field_name, columns)) & self._hidden) - self.read_otherwise
        fields = (set(map(field_name, columns)) - self._hidden) | self.stated.names
        has_answer_field = bool(names.find_annotation_fields(fields, has_reply=False)) or self.layout_name != "records"
        return not has_answer_field or first_of(fields, names.DIALOGUE_FIELDS) is not None

    def _split_dialogue(self, record: Record) -> Iterator[Record]:
        """Yield a record for each question. With an answer in a field of its own, only the last question is asked."""
        count = 1
        with contextlib.suppress(OraRLError):  # Converting the record gives the error again, and lists it.
            name = first_of(values := self._read_fields(record), QUESTION_FIELDS)
            if name and names.is_dialogue(name, values[name]) and not first_of(values, ANSWER_FIELDS):
                count = len(find_questions(read_turns(values[name])))
        if count < 2:
            yield record
            return
        for number in range(1, count + 1):
            yield Record(record.line, f"{record.place}, question {number}", record.value | {QUESTION_NUMBER: number})


def find_unread(values: Values, question: Question, annotation: Sequence[str], read: frozenset[str]) -> frozenset[str]:
    """Return the unread fields. Raise for one that seems to belong to the question, its media or its video's window."""
    traits = bool(question.options), bool(question.images), bool(question.videos)
    unread, suspects = _sort_fields(tuple(values), tuple(annotation), read, *traits)
    for name in suspects:
        text = str(values[name]).strip()
        if is_placeholder(text) or text.lower() in ("true", "false"):
            continue
        if name in names.PARTS_OF_A_QUESTION:
            if text in question.whole_text:
                continue
            meaning, fix = "a part of the question", f"State the question, as in --template '{{{{{name}}}}} ...'"
        elif names.MORE_MEDIA.fullmatch(name):
            meaning, fix = "media that the question needs", "List all images in `images` and all videos in `videos`"
        else:
            meaning = "the window of a clip"
            fix = "If it does, name the window's seconds with --field video_start=NAME and --field video_end=NAME"
        raise NeedsSetting(f"its column `{name}` may hold {meaning}. {fix}. To go on without it, add --ignore {name}.")
    return unread


@functools.lru_cache(1024)
def _sort_fields(
    fields: tuple[str, ...],
    annotation: tuple[str, ...],
    read: frozenset[str],
    options: bool,
    images: bool,
    videos: bool,
) -> tuple[frozenset[str], list[str]]:
    window = set(fields) & set(sum(WINDOW_NAMES, ())) if videos else set()
    used = {first_of(fields, names.QUESTION_FIELDS), *annotation, *window, *OPTION_FIELDS[: None if options else 2]}
    for has_any, synonyms in ((images, IMAGE_FIELDS), (videos, VIDEO_FIELDS)):
        used |= {first_of(fields, (*synonyms, names.ANY_MEDIA))} if has_any else set(synonyms)
    unread = frozenset(fields) - used - _ALWAYS_READ - read
    # Beside an annotation that is spread over columns, a name such as `start_frame` gives that in another unit.
    windows = [name for name in unread if suggests_a_window(name) and ("clip" in name or len(annotation) < 2)]
    others = [name for name in unread if name in names.PARTS_OF_A_QUESTION or names.MORE_MEDIA.fullmatch(name)]
    return unread, sorted(others + (windows if videos and not window else []), reverse=True)
