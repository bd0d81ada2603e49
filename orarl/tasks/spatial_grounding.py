"""Spatial grounding: where in the image is the thing that a phrase refers to? The score is the boxes' IoU."""

import re
from typing import Any

from orarl.tasks import formats
from orarl.tasks.geometry import COORDINATES, Box, annotated_box, answered_box, box_iou
from orarl.tasks.numbers import UNSIGNED
from orarl.tasks.task import VIOLATIONS, Extra, Task, reaches

_KEYS = ("bbox_2d", "bbox", "box", "boxes")
_NUMBER = rf"(-?{UNSIGNED})"
_CORNER = rf"\(\s*{_NUMBER}\s*,\s*{_NUMBER}\s*\)"
_TWO_CORNERS = re.compile(rf"{_CORNER}\s*,\s*{_CORNER}")
_FOUR_NUMBERS = re.compile(r"(?:\s*,\s*|\s+)".join([_NUMBER] * 4))


def parse(ground_truth: Any, extra_info: Extra) -> Box:
    return annotated_box(find_box(ground_truth))


def find_box(ground_truth: Any) -> Any:
    """Return an annotation's four numbers in the order in which they were written."""
    value = _first_box(formats.read_annotation(ground_truth))
    if isinstance(ground_truth, str):
        value = _read_text(formats.unwrap(ground_truth)) or value
    if isinstance(value, str):
        value = _read_text(value) or value
    return value


def score(response: str, box: Box) -> float:
    answer = _read_box(response)
    return 0.0 if answer is None else box_iou(answer, box)


def measure(response: str, box: Box) -> dict[str, float]:
    iou = score(response, box)
    return {"Acc@0.5": reaches(iou, 0.5), "mIoU": iou, VIOLATIONS: _read_box(response) is None}


def _read_box(response: str) -> Box | None:
    if (answer := formats.read_answer(response)) is not None:
        value = _read_text(answer) or _first_box(formats.read_strict_json(answer))
    else:
        value = _read_fence(formats.after_reasoning(response))
    try:
        return answered_box(value)
    except ValueError:
        return None


def oracle(box: Box) -> str:
    return formats.write_answer(formats.write_json([{"bbox_2d": box}]))


_INSTRUCTION = f"Find this in the image. {COORDINATES} Give its box, x1, y1, x2, y2, as in {oracle((90, 40, 520, 760))}"


def _first_box(value: Any) -> Any:
    """Descend to the first box: `[{"bbox_2d": [[1, 2, 3, 4], [5, 6, 7, 8]]}]` gives `[1, 2, 3, 4]`."""
    while True:
        if isinstance(value, dict):
            value = next((value[key] for key in _KEYS if key in value), None)
        elif isinstance(value, list) and value and isinstance(value[0], list | dict):
            value = value[0]
        else:
            return value


def _read_text(text: str) -> list[float] | None:
    match = _TWO_CORNERS.fullmatch(text) or _FOUR_NUMBERS.fullmatch(text)
    return [float(number) for number in match.groups()] if match else None


def _read_fence(text: str) -> Any:
    """Read the JSON in a code fence that Qwen-VL models write when no format is asked for."""
    value = formats.read_strict_json(formats.between(text, f"{formats.FENCE}json", formats.FENCE) or "")
    is_one_object = isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict)
    return value[0].get("bbox_2d") if is_one_object else None


TASK = Task(
    parse,
    score,
    oracle,
    instruction=lambda box: _INSTRUCTION,
    store=formats.write_json,
    aliases=(
        "spatial",
        "visual grounding",
        "image grounding",
        "bbox grounding",
        "refcoco",
        "rec",
        "referring expression comprehension",
    ),
    needs_media=True,
    measure=measure,
    coordinates=list,
)
