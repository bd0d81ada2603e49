"""Converts one record to one sample of prepared data, whose annotation has an oracle that scores."""

import json
from typing import Any

from orarl.data.boxes import Unit
from orarl.data.easyr1_layout import EASYR1, why_unreadable
from orarl.data.media import MARKER
from orarl.data.options import CHOICE_TASKS, SECOND_OPTION, choose_option
from orarl.data.prepare.annotations import check_coordinates, fit_to_clip, in_thousandths
from orarl.data.prepare.source_reader import LeftOut, SourceReader
from orarl.data.record_fields import IMAGE_FIELDS, VIDEO_FIELDS, Question, find_annotation
from orarl.data.records import Record, Values
from orarl.data.schema import FORMAT, FORMAT_KEY, NUMBER_FIELDS, TEXT_FIELDS
from orarl.data.sources import MIN_PIXELS, NeedsSetting, Source
from orarl.errors import OraRLError, excerpt, suggest
from orarl.tasks.formats import plain
from orarl.tasks.numbers import read_optional
from orarl.tasks.registry import FAMILY_FIELDS, RECORD, TASKS, find_family, read_truth
from orarl.tasks.task import Extra, Task

DEFAULT_FPS = 2.0
FULL_SCORE = 1 - 1e-6
_NO_MEDIA = "it names no image or video"

Notes = list[tuple[str, str]]  # the kind and the reason of each thing that the user should know about a usable record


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

    def convert(self, record: Record) -> tuple[dict[str, Any], Question, Notes]:
        """Return the sample first. A NeedsSetting stops the command, and any other ValueError leaves the record out."""
        values, question = self.read(record)
        family = self._find_family(values)
        task = TASKS[family]
        if self._trainer == EASYR1 and (reason := why_unreadable(question.images, question.videos)):
            raise LeftOut("not_for_easyr1", reason)
        notes = [("missing_media", f"there is no file {item}") for item in question.media if item.is_missing][:1]
        if task.needs_media and not question.media:
            self.handle_missing_media(_NO_MEDIA, "Name their column with --field video=NAME or image=NAME.")
            notes.append(("missing_media", _NO_MEDIA))

        extra = self._read_extra(values, question, record)
        given = find_annotation(values, has_sizes=self._unit == "pixels-xywh")
        if task.store is None:  # A user's task may read any field of the record.
            others = {name: value for name, value in values.items() if name not in IMAGE_FIELDS + VIDEO_FIELDS}
            extra[RECORD] = _as_text(others | {"ground_truth": given})
        annotation = self._parse_annotation(family, given, values, question, extra)
        if family in CHOICE_TASKS and isinstance(annotation, str) and not SECOND_OPTION.search(question.text):
            notes.append(("no_options", "its question lists no options; --field options=NAME names their column"))
        annotation, late = fit_to_clip(task, annotation, extra, question, self.source.late_spans)
        if late:
            notes.append(("late_span" if self.source.late_spans == "keep" else "trimmed", late))
        if task.store is None or "oracle" in extra or "segmentation_output" in extra:  # Any other oracle scores 1.
            notes += _score_oracle(task, annotation, extra.get("oracle"))

        text = "\n".join(filter(None, (_place_media(question), task.instruction(annotation))))
        system = [] if question.system is None else [{"role": "system", "content": question.system}]
        stored = task.store(annotation) if task.store else _as_text(given)
        sample = {
            "data_source": family,
            "prompt": [*system, {"role": "user", "content": text}],
            **self._describe_media(question),
            "reward_model": {"style": "rule", "ground_truth": stored},
            "extra_info": extra,
        }
        return sample, question, notes

    def _find_family(self, values: Values) -> str:
        if (family := find_family(self._family, values)) is None:
            given = [f"{name} {excerpt(values[name])}" for name in FAMILY_FIELDS if name in values]
            reason = f"no task is meant by {' or '.join(given)}" if given else "it does not name its task"
            raise NeedsSetting(f"{reason}. Name one with --task: {', '.join(TASKS)}.")
        return family

    def _parse_annotation(self, family: str, given: Any, values: Values, question: Question, extra: Extra) -> Any:
        task = TASKS[family]
        try:
            converted = in_thousandths(task, given, values, question, self._unit)
            if question.options and family in CHOICE_TASKS:
                converted = choose_option(given, question.options, self.source.option_numbers)
            annotation = read_truth(task, converted, extra, self._family or values.get("task"))
            if task.coordinates is not None:
                check_coordinates(task.coordinates(annotation), self._unit, names_task=bool(find_family(None, values)))
        except NeedsSetting:
            raise
        except ValueError as error:
            raise LeftOut("bad_annotation", f"its {family} annotation is unusable: {error}") from None
        return annotation

    def _read_extra(self, values: Values, question: Question, record: Record) -> dict[str, Any]:
        """Return all that a reward function needs, because verl gives it neither `videos` nor any other column."""
        extra: dict[str, Any] = {name: _as_text(values[name]) for name in TEXT_FIELDS if name in values}
        extra |= {name: read_optional(values[name]) for name in NUMBER_FIELDS if name in values}
        if question.videos and not extra.get("fps") and FORMAT_KEY not in values:
            extra["fps"] = question.video_fps[0]  # In prepared data this is the sampling rate, and not the file's.
        source = _as_text(values.get("source", self._name))
        origin = f"{self._file}, {record.place}"
        return extra | {FORMAT_KEY: FORMAT, "source": source, "origin": origin, "question": question.text}

    def _describe_media(self, question: Question) -> dict[str, list[dict[str, Any]]]:
        source = self.source
        pixels = source.frame_pixels if self.layout.has_frames else source.image_pixels
        images = [{"image": item.path, "min_pixels": MIN_PIXELS, "max_pixels": pixels} for item in question.images]
        frames = {"max_frames": source.max_frames, "min_pixels": MIN_PIXELS, "max_pixels": source.frame_pixels}
        videos = [
            {"video": item.path, "fps": source.fps or fps or DEFAULT_FPS, **frames}
            for item, fps in zip(question.videos, question.video_fps, strict=True)
        ]
        return {"images": images, "videos": videos}


def _score_oracle(task: Task, annotation: Any, given: str | None) -> Notes:
    oracle = given or task.oracle(annotation)
    if (score := task.score(oracle, annotation)) >= FULL_SCORE:
        return []
    reason = f"its oracle {excerpt(oracle)} scores {score:.3g}"
    if not score > 0:
        raise LeftOut("bad_annotation", reason)
    return [("low_oracle", reason)]


def _place_media(question: Question) -> str:
    """Return the text with one marker for each image and video. A question without markers gets them in front."""
    wanted = ["video" if item.is_video else "image" for item in question.media]
    found = MARKER.findall(question.text)
    if wanted and not found:
        return "".join(f"<{kind}>" for kind in wanted) + f"\n{question.text}"
    if wanted and (sorted(found) != wanted or MARKER.search(question.system or "")):
        counts = f"{len(question.images)} image(s) and {len(question.videos)} video(s)"
        raise OraRLError(f"its markers, {' '.join(f'<{kind}>' for kind in found)}, do not match its {counts}")
    return question.text


def _as_text(value: Any) -> str:
    def spell(item: Any) -> str:
        return item.decode(errors="replace") if isinstance(item, bytes) else str(item)

    return value if isinstance(value, str) else json.dumps(plain(value), ensure_ascii=False, default=spell)
