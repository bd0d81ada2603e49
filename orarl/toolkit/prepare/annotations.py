"""Brings an annotation into the frame that the model sees: boxes in thousandths, and times from a clip's start."""

import re
from typing import Any

from orarl.errors import NeedsSetting, OraRLError, excerpt
from orarl.samples.dialogues import ASSISTANT
from orarl.samples.media import WHOLE_VIDEO, Clip, measure_once, read_clip, read_entry
from orarl.samples.record_fields import Question
from orarl.samples.records import LeftOut, Values
from orarl.samples.sample import LATE_BY
from orarl.tasks import spatial_grounding, temporal_grounding
from orarl.tasks.annotations import read_annotation
from orarl.tasks.formats import write_json
from orarl.tasks.geometry import SCALE, Unit, rescale
from orarl.tasks.numbers import read_optional
from orarl.tasks.task import Task

_SAY_UNIT = "Say what its boxes are in: --boxes thousandths, fractions, pixels or pixels-xywh."
_BOX = re.compile(r"\[ *-?[0-9.]+ *(?:, *-?[0-9.]+ *){3}\]|\([0-9]+, ?[0-9]+\), ?\([0-9]+, ?[0-9]+\)")
_SAY_TIMES = "Say where its times count from: --clip-times clip or video."
_SAME_LENGTH = 2.0  # seconds by which a file that was cut may differ from its window


def find_unit(values: Values, unit: Unit | None) -> Unit | None:
    """Return the unit of a record's boxes. ms-swift's `objects` are in pixels, unless their `bbox_type` is `norm1`."""
    objects = read_annotation(values["objects"]) if "objects" in values else None
    if not (isinstance(objects, dict) and "bbox" in objects):
        return unit
    if (kind := objects.get("bbox_type")) not in (None, "real", "norm1"):
        raise OraRLError(f"the `bbox_type` of its `objects` is neither real nor norm1, but {excerpt(kind)}")
    return "fractions" if kind == "norm1" else unit or "pixels"


def rescale_prompt(question: Question, values: Values, unit: Unit | None) -> Question:
    """Bring the boxes of earlier replies, and those that `objects` put into any turn, into thousandths too."""
    if unit in (None, "thousandths"):
        return question

    def rewrite(text: str) -> str:
        task = spatial_grounding.TASK
        return _BOX.sub(lambda box: write_json(in_thousandths(task, box[0], values, question, unit)[0]), text)

    is_filled = "objects" in values
    history = [
        turn._replace(text=rewrite(turn.text)) if is_filled or turn.role == ASSISTANT else turn
        for turn in question.history
    ]
    return question._replace(text=rewrite(question.text) if is_filled else question.text, history=history)


def in_thousandths(task: Task, given: Any, values: Values, question: Question, unit: Unit | None) -> Any:
    if task.coordinates is None or unit in (None, "thousandths"):
        return given
    value = spatial_grounding.find_boxes(given) if task is spatial_grounding.TASK else read_annotation(given)
    width, height = (1, 1) if unit == "fractions" else _size(values, question)
    return rescale(value, width, height, has_sizes=unit == "pixels-xywh")


def check_coordinates(numbers: list[float], unit: Unit | None, names_task: bool) -> None:
    """Without a unit, assume thousandths only for a record that names its task, as the published format does."""
    low, high = min(numbers), max(numbers)
    if unit is None and (not names_task or high > SCALE or 0 < high <= 1):
        raise NeedsSetting(f"its coordinates reach {high:g}, which may not be thousandths of the image. {_SAY_UNIT}")
    if low < 0 or high > SCALE:
        raise OraRLError(f"a coordinate is at {low if low < 0 else high:g} thousandths, outside the image")


def _size(values: Values, question: Question) -> tuple[float, float]:
    width, height = read_optional(values.get("width")), read_optional(values.get("height"))
    if width and height:
        return width, height
    if not question.media or question.media[0].is_missing:
        raise NeedsSetting("its size in pixels is unknown. Set --media-root, or add width and height to each record.")
    return measure_once(question.media[0], decodes=True)[:2]


def find_clips(values: Values, question: Question) -> list[Clip]:
    """Return each video's window, which its entry or the record gives."""
    clips = [read_entry(entry) for entry in question.video_entries]
    if (clip := read_clip(values)) == WHOLE_VIDEO:
        return clips
    if len(clips) > 1 or clips[0] not in (WHOLE_VIDEO, clip):
        raise OraRLError(f"its window, {clip}, cannot be that of each of its videos")
    return [clip]


def count_from_start(task: Task, annotation: Any, clip: Clip, times: str | None) -> Any:
    """Return the annotation with times from the clip's start. `times` is the setting `clip_times`."""
    last = task.last_second(annotation)
    if last is None or clip.start == 0 or times == "clip":
        return annotation
    if times is None:
        first = min(start for start, _ in annotation) if task is temporal_grounding.TASK else last
        fits_video = clip.start - LATE_BY <= first and last <= clip.end + LATE_BY
        if fits_video and last > clip.end - clip.start + LATE_BY:
            raise NeedsSetting(
                f"its clip runs {clip} of the video, and its annotation reaches {last:g} s. {_SAY_TIMES}"
            )
        return annotation
    if task is not temporal_grounding.TASK:
        raise NeedsSetting("--clip-times video moves only the spans of temporal grounding. Count others from the clip.")
    if (first := min(start for start, _ in annotation)) < clip.start - LATE_BY:
        raise OraRLError(f"its span starts at {first:g} s, before its clip does at {clip.start:g} s")
    return [tuple(max(round(time - clip.start, 6), 0.0) for time in span) for span in annotation]


def fit_to_file(clip: Clip, seconds: float | None) -> Clip:
    """Return the window, or the whole video if its file holds only the window. Raise if the file lacks the window."""
    if clip == WHOLE_VIDEO or seconds is None:
        return clip
    if clip.seconds is not None and abs(seconds - clip.seconds) <= _SAME_LENGTH < clip.end - seconds:
        return WHOLE_VIDEO
    if clip.start >= seconds - LATE_BY:
        raise OraRLError(f"its clip starts at {clip.start:g} s, and its video lasts {seconds:g} s")
    return clip if clip.end <= seconds + LATE_BY else Clip(clip.start, round(seconds, 6))


def fit_to_clip(task: Task, annotation: Any, seconds: float | None, late_spans: str) -> tuple[Any, str]:
    """Return the annotation, and a clause if it ran past the clip. In 3 s, [(2, 9), (5, 6)] is trimmed to [(2, 3)]."""
    if seconds is None or (last := task.last_second(annotation)) is None or last <= seconds + LATE_BY:
        return annotation, ""
    problem = f"it reaches {last:g} s, in a clip of {seconds:g} s"
    if late_spans == "keep":
        return annotation, problem
    if late_spans == "trim" and task is temporal_grounding.TASK:
        spans = [(start, min(end, round(seconds, 2))) for start, end in annotation if start < seconds]
        if spans:
            return [(min(span), max(span)) for span in spans], problem
    raise LeftOut("late_span", problem)
