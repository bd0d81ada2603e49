"""Converts one record to one sample of prepared data, whose oracle earns the full score."""

import contextlib
import functools
from collections import Counter
from typing import Any, NamedTuple

from orarl.errors import NeedsSetting, OraRLError, excerpt, suggest
from orarl.samples import record_fields as names
from orarl.samples.host_layouts import EASYR1, why_unreadable
from orarl.samples.media import WHOLE_VIDEO, Clip, measure_once
from orarl.samples.record_fields import Question
from orarl.samples.records import LeftOut, Record, Values, field_name
from orarl.samples.sample import FORMAT, FORMAT_KEY, NUMBER_FIELDS, TEXT_FIELDS, as_json
from orarl.samples.stated_fields import list_fields
from orarl.tasks import answer_formats, math, text
from orarl.tasks.beside_question import choose_answer, remark_on
from orarl.tasks.choices import read_place
from orarl.tasks.geometry import Unit
from orarl.tasks.numbers import read_optional
from orarl.tasks.registry import FAMILY_FIELDS, RECORD, TASKS, find_family, read_response, read_truth, write_oracle
from orarl.tasks.task import AGREEING_OVERLAP, FULL_SCORE, Extra, Task
from orarl.toolkit.check.judge import OracleJudge
from orarl.toolkit.prepare import annotations, own_reward, prompts
from orarl.toolkit.prepare.source_reader import SourceReader, find_unread
from orarl.toolkit.prepare.sources import Source

MOST_LABELS = 1000
_NO_MEDIA = "it names no image or video"
_NOT_IN_A_RECORD = (*names.IMAGE_FIELDS, *names.VIDEO_FIELDS, names.QUESTION_NUMBER)

Notes = list[tuple[str, str]]  # the kind and the reason of each thing that the user should know about a usable record


class Converted(NamedTuple):
    sample: dict[str, Any]
    question: Question
    notes: Notes
    clips: list[Clip]  # the window of each video
    group: str | None  # Samples that share it are held out together.


class Converter(SourceReader):
    def __init__(self, source: Source, trainer: str, judge: OracleJudge | None = None) -> None:
        """`judge` has the user's reward function, which then scores each oracle, and needs no task."""
        super().__init__(source)
        self._trainer, self.judge = trainer, judge
        self._name, self._file = source.name or source.input.stem, source.input.name
        self._family = source.task or self.layout.task
        self.has_task = judge is None or find_family(source.task, {}) is not None
        if self.has_task and self._family is not None and find_family(self._family, {}) is None:
            raise OraRLError(f"No task is named {self._family!r}. {suggest(self._family, TASKS)} Or add --reward.")
        self._unit: Unit | None = source.boxes or ("thousandths" if self.layout.task else None)
        self._numbers = source.option_numbers or self.layout.option_numbers
        self._read = self.read_otherwise | self.stated.names | {*names.PARTS_OF_A_QUESTION * self.has_template}
        self.unread: set[str] = set()  # the columns of which some record made no use

    @functools.cached_property
    def labels(self) -> tuple[str, ...]:
        """The stated labels, or else those of all the source's splits, each in its commonest spelling."""
        counts = Counter[str]()
        for record in () if self.source.labels else self.records():
            with contextlib.suppress(ValueError):  # Converting the record gives the error again, and lists it.
                values, question = self.read(record, is_trained=False)
                if self._find_family(values) == "label":
                    counts[text.parse_label(self._read_annotation(values, question, None)[1], {}).name] += 1
            if len(counts) > MOST_LABELS:
                raise NeedsSetting(f"The file has over {MOST_LABELS:,} labels. For free text, use --task exact_match.")
        spellings = {text.simplify_label(label): label for label, _ in reversed(counts.most_common())}
        return self.source.labels or tuple(spellings[label] for label in sorted(spellings))

    def convert(self, record: Record) -> Converted:
        """A NeedsSetting stops the command, and any other ValueError leaves the record out."""
        values, question = self.read(record)
        family = self._find_family(values) if self.has_task else ""
        task, unit = TASKS.get(family, own_reward.TASK), annotations.find_unit(values, self._unit)
        notes, lengths = self._check_media(task, question)
        if task.store is not None and self.marks.can_change:
            values = self.respell_numbers(values, family, question)
        fields, given = self._read_annotation(values, question, unit)
        if task.store is not None or not self.has_task:  # A registered task builds on every field.
            unread = find_unread(values, question, fields, self._read)
            self.unread |= unread if self.has_task else set()

        extra = self._read_extra(values, question, record)
        kept = {text.LABELS: self.labels} if task is text.LABEL else {}
        if task.store is None:  # A user's task or function may read any field of the record.
            ignored = {*_NOT_IN_A_RECORD, *map(field_name, self.source.ignore)}
            others = (values if self.has_task else record.value).items()
            kept = {name: value for name, value in others if field_name(name) not in ignored} | {"ground_truth": given}
        extra[RECORD] = as_json(kept) if kept else None
        annotation = self._parse_annotation(family, task, given, values, question, extra, unit)
        notes += remark_on(family, annotation, question.whole_text, question.options)
        if task is math.TASK and annotation.left_out:
            del extra["solution"]
        clips: list[Clip] = []
        if question.videos:
            annotation, clips = self._follow_clips(task, annotation, values, question, lengths, extra, notes)
        if "objects" in values or (question.history and task.coordinates is not None):
            question = annotations.rescale_prompt(question, values, unit)
            extra["question"] = question.text

        instruction, answer_format = prompts.choose_instruction(task, annotation, question, self.source)
        if answer_format is not None:
            extra[RECORD] = as_json(kept | {answer_formats.KEY: answer_format})
        pixels = self.source.frame_pixels if self.layout.has_frames else self.source.image_pixels
        sample = {
            "data_source": family or self.source.task or self._name,
            "prompt": prompts.write_messages(question, instruction),
            "images": prompts.write_images(question, pixels),
            "videos": prompts.write_videos(question, clips, self.source),
            "reward_model": {"style": "rule", "ground_truth": task.store(annotation) if task.store else as_json(given)},
            "extra_info": extra,
        }
        if self.judge is not None:
            if wrong := own_reward.check_oracle(self.judge, sample, self.has_task, self.source.answer_format):
                notes.append(("wrong_working", wrong))
        elif task.store is None or answer_format or "oracle" in extra or "segmentation_output" in extra:
            notes += _score_oracle(task, annotation, extra)  # Any other oracle scores 1.
        dialogue = f"{self.source.input}{record.place.rpartition(',')[0]}" if names.QUESTION_NUMBER in values else None
        group = as_json(values["group"]) if "group" in self.stated.names & values.keys() else dialogue
        return Converted(sample, question, notes, clips, group)

    def _find_family(self, values: Values) -> str:
        if (family := find_family(self._family, values)) is None:
            given = [f"{name} {excerpt(values[name])}" for name in FAMILY_FIELDS if name in values]
            reason = f"no task is meant by {' or '.join(given)}" if given else "it does not name its task"
            if self.layout.has_other_tasks:
                raise LeftOut("no_task", reason)
            raise NeedsSetting(f"{reason}. Name one with --task: {', '.join(TASKS)}. Or give your own --reward.")
        return family

    def _check_media(self, task: Task, question: Question) -> tuple[Notes, list[float | None]]:
        """Return the notes, and the length of each video that was opened."""
        if self._trainer == EASYR1 and (reason := why_unreadable(question.images, question.videos)):
            raise LeftOut("not_for_easyr1", reason)
        media, skips = question.media, self.source.skip_media
        if task.needs_media and not media:
            fix = "Name their column with --field video=NAME or image=NAME. For text, use --task multiple_choice."
            self.handle_missing_media(_NO_MEDIA, fix)
            return [("missing_media", _NO_MEDIA)], []
        try:
            lengths = [None if skips or item.is_missing else measure_once(item, decodes=True).seconds for item in media]
        except OraRLError as error:
            raise LeftOut("unreadable_media", str(error)) from None
        notes = [("missing_media", f"there is no file {item}") for item in media if item.is_missing][:1]
        return notes, lengths[len(question.images) :]

    def _read_annotation(self, values: Values, question: Question, unit: Unit | None) -> tuple[Any, Any]:
        """Return the fields that hold the annotation, and the annotation as the record spells it."""
        if (named := names.first_of(self.stated.names, names.FINAL_FIELDS)) and named not in values:
            raise OraRLError(f"it has no annotation in `{self.stated.paths.get(named, named)}`")
        fields = names.find_annotation_fields(values, question.reply is not None)
        if not fields and not (question.reply and question.reply.text):
            raise OraRLError(f"it has no annotation. {list_fields(values)}; --field answer=NAME names one")
        return fields, names.read_annotation_fields(values, fields, question, has_sizes=unit == "pixels-xywh")

    def _parse_annotation(
        self, family: str, task: Task, given: Any, values: Values, question: Question, extra: Extra, unit: Unit | None
    ) -> Any:
        try:
            given = annotations.in_thousandths(task, given, values, question, unit)
            if task is text.LABEL and (place := read_place(str(given), len(self.labels), self._numbers)) is not None:
                given = self.labels[place]
            given = choose_answer(family, given, question.text, question.options, self._numbers)
            annotation = read_truth(task, given, extra, self._family or values.get("task"))
            if task.coordinates is not None:
                annotations.check_coordinates(task.coordinates(annotation), unit, bool(find_family(None, values)))
        except NeedsSetting:
            raise
        except ValueError as error:
            raise LeftOut("bad_annotation", f"its {family} annotation is unusable: {error}") from None
        return annotation

    def _follow_clips(
        self, task: Task, annotation: Any, values: Values, question: Question, lengths: Any, extra: Any, notes: Notes
    ) -> tuple[Any, list[Clip]]:
        """Return the annotation within its clip's time, and the windows. Enter the clip's length in `extra`."""
        clips = annotations.find_clips(values, question)
        if len(clips) == 1 and clips != [WHOLE_VIDEO]:
            times = "clip" if FORMAT_KEY in values else self.source.clip_times
            annotation = annotations.count_from_start(task, annotation, clips[0], times)
            extra["video_second"] = clips[0].seconds
        clips = list(map(annotations.fit_to_file, clips, lengths))
        if len(clips) == 1 and clips[0].seconds is not None:  # The file may end within the window.
            extra["video_second"] = clips[0].seconds
        if shown := [clip for clip in clips if clip != WHOLE_VIDEO]:
            if self._trainer == EASYR1:
                raise LeftOut("not_for_easyr1", "it shows a clip of its video, and EasyR1 reads only whole files")
            notes.append(("clip", f"the model sees its video {shown[0]}"))
        seconds = min(filter(None, (extra.get("video_second"), max(filter(None, lengths), default=0))), default=None)
        annotation, late = annotations.fit_to_clip(task, annotation, seconds, self.source.late_spans)
        notes += [("late_span" if self.source.late_spans == "keep" else "trimmed", late)] if late else []
        return annotation, clips

    def _read_extra(self, values: Values, question: Question, record: Record) -> dict[str, Any]:
        """Return all that a reward function needs, because verl gives it neither `videos` nor any other column."""
        extra: dict[str, Any] = {name: as_json(values[name]) for name in TEXT_FIELDS if name in values}
        extra |= {name: read_optional(values[name]) for name in NUMBER_FIELDS if name in values}
        if question.reply and question.reply.reasoning:
            extra.setdefault("solution", question.reply.reasoning)
        if question.videos and not extra.get("fps") and FORMAT_KEY not in values:
            # In prepared data, an entry's rate is that of the sampling, and not the file's.
            extra["fps"] = read_optional(question.video_entries[0].get("fps"))
        source, origin = as_json(values.get("source", self._name)), f"{self._file}, {record.place}"
        return extra | {FORMAT_KEY: FORMAT, "source": source, "origin": origin, "question": question.text}


def _score_oracle(task: Task, annotation: Any, extra: Extra) -> Notes:
    oracle = extra.get("oracle") or write_oracle(task, annotation, extra)
    if (score := task.choose_score(True)(read_response(task, oracle, extra), annotation)) >= FULL_SCORE:
        return []
    reason = f"its oracle {excerpt(oracle)} scores {score:.3g}"
    if not ("segmentation_output" in extra and score >= AGREEING_OVERLAP):  # A box and points only outline a mask.
        raise LeftOut("bad_annotation", reason)
    return [("low_oracle", reason)]
