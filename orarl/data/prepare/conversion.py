"""Converts one record to one sample of prepared data, whose annotation has an oracle that scores."""

import json
from typing import Any, NamedTuple

from orarl.data.boxes import Unit
from orarl.data.clips import WHOLE_VIDEO, Clip
from orarl.data.easyr1_layout import EASYR1, why_unreadable
from orarl.data.prepare import annotations, prompts, windows
from orarl.data.prepare.answers import choose_answer, remark_on
from orarl.data.prepare.columns import Columns, Traits, find_columns, require_harmless
from orarl.data.prepare.source_reader import SourceReader
from orarl.data.record_fields import IMAGE_FIELDS, QUESTION_NUMBER, VIDEO_FIELDS, Question, read_annotation_fields
from orarl.data.records import LeftOut, Record, Values
from orarl.data.schema import FORMAT, FORMAT_KEY, FORMAT_WITH_CLIPS, NUMBER_FIELDS, TEXT_FIELDS
from orarl.data.sources import Source
from orarl.errors import NeedsSetting, OraRLError, excerpt, suggest
from orarl.tasks.annotations import plain
from orarl.tasks.numbers import read_optional
from orarl.tasks.registry import FAMILY_FIELDS, RECORD, TASKS, find_family, read_truth
from orarl.tasks.task import Extra, Task

FULL_SCORE = 1 - 1e-6
_NO_MEDIA = "it names no image or video"
_NOT_IN_A_RECORD = (*IMAGE_FIELDS, *VIDEO_FIELDS, QUESTION_NUMBER)

Notes = list[tuple[str, str]]  # the kind and the reason of each thing that the user should know about a usable record


class Converted(NamedTuple):
    sample: dict[str, Any]
    question: Question
    notes: Notes
    clips: list[Clip] | None  # the window of each video, unless the sample shows all of them whole


class Converter(SourceReader):
    def __init__(self, source: Source, trainer: str) -> None:
        super().__init__(source)
        self._trainer = trainer
        self._name = source.name or source.input.stem
        self._file = source.input.name
        self._family = source.task or self.layout.task
        if self._family is not None and find_family(self._family, {}) is None:
            raise OraRLError(f"No task is named {self._family!r}. {suggest(self._family, TASKS)}")
        self._unit: Unit | None = "thousandths" if self.layout.task else source.boxes
        self._image_pixels = source.frame_pixels if self.layout.has_frames else source.image_pixels
        self.unread: set[str] = set()  # the columns of which some record made no use

    def convert(self, record: Record) -> Converted:
        """A NeedsSetting stops the command, and any other ValueError leaves the record out."""
        values, question = self.read(record)
        family = self._find_family(values)
        task, unit = TASKS[family], annotations.find_unit(values, self._unit)
        notes = self._check_media(task, question)
        columns = self._find_columns(family, values, question, unit)
        if task.store is not None and self.marks.can_change:
            values = self.respell_numbers(values, family, question)

        extra = self._read_extra(values, question, record)
        given = read_annotation_fields(values, columns.annotation, question, has_sizes=unit == "pixels-xywh")
        if task.store is None:  # A user's task may read any field of the record.
            others = {name: value for name, value in values.items() if name not in _NOT_IN_A_RECORD}
            extra[RECORD] = _as_text(others | {"ground_truth": given})
        annotation = self._parse_annotation(family, given, values, question, extra, unit)
        notes += remark_on(family, annotation, question)
        clips = None
        if columns.clip or any(question.video_entries):
            annotation, clips = self._follow_clips(task, annotation, values, columns, question, extra)
            notes += [("clip", f"the model sees its video {clip}") for clip in clips or () if clip != WHOLE_VIDEO][:1]
        annotation, late = annotations.fit_to_clip(task, annotation, extra, question, self.source.late_spans)
        if late:
            notes.append(("late_span" if self.source.late_spans == "keep" else "trimmed", late))
        if task.store is None or "oracle" in extra or "segmentation_output" in extra:  # Any other oracle scores 1.
            notes += _score_oracle(task, annotation, extra.get("oracle"))

        if "objects" in values or (question.history and task.coordinates is not None):
            question = annotations.rescale_prompt(question, values, unit)
            extra["question"] = question.text
        stored = task.store(annotation) if task.store else _as_text(given)
        sample = {
            "data_source": family,
            "prompt": prompts.write_messages(question, task.instruction(annotation)),
            "images": prompts.write_images(question, self._image_pixels),
            "videos": prompts.write_videos(question, self.source),
            "reward_model": {"style": "rule", "ground_truth": stored},
            "extra_info": extra,
        }
        return Converted(sample, question, notes, clips)

    def _find_family(self, values: Values) -> str:
        if (family := find_family(self._family, values)) is None:
            given = [f"{name} {excerpt(values[name])}" for name in FAMILY_FIELDS if name in values]
            reason = f"no task is meant by {' or '.join(given)}" if given else "it does not name its task"
            if self.layout.has_other_tasks:
                raise LeftOut("no_task", reason)
            raise NeedsSetting(f"{reason}. Name one with --task: {', '.join(TASKS)}.")
        return family

    def _check_media(self, task: Task, question: Question) -> Notes:
        if self._trainer == EASYR1 and (reason := why_unreadable(question.images, question.videos)):
            raise LeftOut("not_for_easyr1", reason)
        media = question.media
        if task.needs_media and not media:
            self.handle_missing_media(_NO_MEDIA, "Name their column with --field video=NAME or image=NAME.")
            return [("missing_media", _NO_MEDIA)]
        return [("missing_media", f"there is no file {item}") for item in media if item.is_missing][:1]

    def _find_columns(self, family: str, values: Values, question: Question, unit: Unit | None) -> Columns:
        has_media = bool(question.images), bool(question.videos)
        task, has_reply = TASKS[family], question.reply is not None
        has_boxes = task.coordinates is not None and unit is not None
        traits = Traits(family, has_reply, bool(question.options), *has_media, has_boxes)
        columns = find_columns(tuple(values), traits, self.read_otherwise)
        if task.store is not None and columns.unread:  # A user's task gets every field.
            require_harmless(columns.suspects, values, question.whole_text)
            self.unread |= columns.unread
        return columns

    def _parse_annotation(
        self, family: str, given: Any, values: Values, question: Question, extra: Extra, unit: Unit | None
    ) -> Any:
        task = TASKS[family]
        try:
            given = annotations.in_thousandths(task, given, values, question, unit)
            given = choose_answer(family, given, question, self.source.option_numbers)
            annotation = read_truth(task, given, extra, self._family or values.get("task"))
            if task.coordinates is not None:
                names_task = bool(find_family(None, values))
                annotations.check_coordinates(task.coordinates(annotation), unit, names_task)
        except NeedsSetting:
            raise
        except ValueError as error:
            raise LeftOut("bad_annotation", f"its {family} annotation is unusable: {error}") from None
        return annotation

    def _follow_clips(
        self, task: Task, annotation: Any, values: Values, columns: Columns, question: Question, extra: dict[str, Any]
    ) -> tuple[Any, list[Clip] | None]:
        """Return the annotation in its clip's time and the windows, and enter the clip's length in `extra`."""
        clips = windows.find_clips(values, columns.clip, question, task, annotation)
        if len(clips) == 1 and clips != [WHOLE_VIDEO]:
            times = "clip" if FORMAT_KEY in values else self.source.clip_times
            annotation = windows.count_from_start(task, annotation, clips[0], values, columns.clip, times)
            extra["video_second"] = clips[0].seconds
        clips = [windows.fit_to_file(clip, question, number) for number, clip in enumerate(clips)]
        if len(clips) == 1 and clips[0].seconds is not None:  # The file may end within the window.
            extra["video_second"] = clips[0].seconds
        if all(clip == WHOLE_VIDEO for clip in clips):
            return annotation, None
        if self._trainer == EASYR1:
            raise LeftOut("not_for_easyr1", "it shows a clip of its video, and EasyR1 reads only whole files")
        extra[FORMAT_KEY] = FORMAT_WITH_CLIPS
        return annotation, clips

    def _read_extra(self, values: Values, question: Question, record: Record) -> dict[str, Any]:
        """Return all that a reward function needs, because verl gives it neither `videos` nor any other column."""
        extra: dict[str, Any] = {name: _as_text(values[name]) for name in TEXT_FIELDS if name in values}
        extra |= {name: read_optional(values[name]) for name in NUMBER_FIELDS if name in values}
        if question.videos and not extra.get("fps") and FORMAT_KEY not in values:
            # In prepared data, an entry's rate is that of the sampling, and not the file's.
            extra["fps"] = read_optional(question.video_entries[0].get("fps"))
        source = _as_text(values.get("source", self._name))
        origin = f"{self._file}, {record.place}"
        return extra | {FORMAT_KEY: FORMAT, "source": source, "origin": origin, "question": question.text}


def _score_oracle(task: Task, annotation: Any, given: str | None) -> Notes:
    oracle = given or task.oracle(annotation)
    if (score := task.score(oracle, annotation)) >= FULL_SCORE:
        return []
    reason = f"its oracle {excerpt(oracle)} scores {score:.3g}"
    if not score > 0:
        raise LeftOut("bad_annotation", reason)
    return [("low_oracle", reason)]


def _as_text(value: Any) -> str:
    def spell(item: Any) -> str:
        return item.decode(errors="replace") if isinstance(item, bytes) else str(item)

    return value if isinstance(value, str) else json.dumps(plain(value), ensure_ascii=False, default=spell)
