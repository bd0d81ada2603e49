"""Brings an annotation's boxes into thousandths of the image."""

import re
from typing import Any

from orarl.data.dialogues import ASSISTANT
from orarl.data.media import measure_once
from orarl.data.record_fields import Question
from orarl.data.records import Values
from orarl.errors import NeedsSetting, OraRLError, excerpt
from orarl.tasks import spatial_grounding
from orarl.tasks.annotations import read_annotation
from orarl.tasks.box_units import Unit, rescale
from orarl.tasks.formats import write_json
from orarl.tasks.geometry import SCALE
from orarl.tasks.numbers import read_optional
from orarl.tasks.task import Task

_SAY_UNIT = "Say what its boxes are in: --boxes thousandths, fractions, pixels or pixels-xywh."
_BOX = re.compile(r"\[ *-?[0-9.]+ *(?:, *-?[0-9.]+ *){3}\]|\([0-9]+, ?[0-9]+\), ?\([0-9]+, ?[0-9]+\)")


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
