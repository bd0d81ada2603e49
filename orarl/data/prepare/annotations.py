"""Brings an annotation's boxes into thousandths of the image, and its times within the clip."""

import functools
import re
from typing import Any

from orarl.data.boxes import Unit, rescale
from orarl.data.dialogues import ASSISTANT
from orarl.data.media import Shape, measure
from orarl.data.record_fields import Question
from orarl.data.records import LeftOut, Values
from orarl.data.schema import LATE_BY
from orarl.errors import NeedsSetting, OraRLError, excerpt
from orarl.tasks import spatial_grounding, temporal_grounding
from orarl.tasks.annotations import read_annotation
from orarl.tasks.formats import write_json
from orarl.tasks.geometry import SCALE
from orarl.tasks.numbers import read_optional
from orarl.tasks.task import Extra, Task

_SAY_UNIT = "Say what its boxes are in: --boxes thousandths, fractions, pixels or pixels-xywh."
_BOX = re.compile(r"\[ *-?[0-9.]+ *(?:, *-?[0-9.]+ *){3}\]|\([0-9]+, ?[0-9]+\), ?\([0-9]+, ?[0-9]+\)")

measure_once = functools.lru_cache(1024)(measure)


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


def fit_to_clip(task: Task, annotation: Any, extra: Extra, question: Question, late_spans: str) -> tuple[Any, str]:
    """Return the annotation, and a clause if it ran past the clip. Only `trim` and `drop` open the video.

    In a clip of 3 s, `trim` turns the spans [(2, 9.5), (5, 6)] into [(2, 3)].
    """
    if (last := task.last_second(annotation)) is None:
        return annotation, ""
    seconds = extra.get("video_second")
    if seconds is None and late_spans != "keep" and len(question.videos) == 1:
        seconds = _shape(question, "the video's length", "video_second").seconds
    if seconds is None or last <= seconds + LATE_BY:
        return annotation, ""
    problem = f"it reaches {last:g} s, in a clip of {seconds:g} s"
    if late_spans == "keep":
        return annotation, problem
    if late_spans == "trim" and task is temporal_grounding.TASK:
        spans = [(start, min(end, round(seconds, 2))) for start, end in annotation if start < seconds]
        if spans:
            return [(min(span), max(span)) for span in spans], problem
    raise LeftOut("late_span", problem)


def _size(values: Values, question: Question) -> tuple[float, float]:
    width, height = read_optional(values.get("width")), read_optional(values.get("height"))
    return (width, height) if width and height else _shape(question, "the size in pixels", "width and height")[:2]


def _shape(question: Question, what: str, columns: str) -> Shape:
    if not question.media or question.media[0].is_missing:
        raise NeedsSetting(f"{what} is unknown without the media. Set --media-root, or add {columns} to each record.")
    return measure_once(question.media[0])
