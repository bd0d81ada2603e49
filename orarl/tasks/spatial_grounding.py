"""Spatial grounding: where in the image is the thing that a phrase refers to? The score is the boxes' IoU."""

import re
from typing import Any

from orarl.errors import OraRLError, excerpt
from orarl.tasks import formats
from orarl.tasks.annotations import read_annotation, unwrap
from orarl.tasks.geometry import COORDINATES, Box, annotated_box, annotated_numbers, answered_box, box_iou
from orarl.tasks.numbers import UNSIGNED
from orarl.tasks.task import VIOLATIONS, Extra, Task, add_new_targets, reaches

_KEYS = ("bbox_2d", "bbox", "box", "boxes")
_CORNERS = ("x1", "y1", "x2", "y2")
# Qwen-VL's marks around a box, and the name of the object with its own marks.
_QWEN_TOKENS = re.compile(
    r"<\|object_ref_start\|>[^<]*<\|object_ref_end\|>|<ref>[^<]*</ref>|<\|box_(?:start|end)\|>|</?box>"
)
_NUMBER = rf"(-?{UNSIGNED})"
_CORNER = rf"\(\s*{_NUMBER}\s*,\s*{_NUMBER}\s*\)"
_TWO_CORNERS = re.compile(rf"{_CORNER}\s*,\s*{_CORNER}")
_FOUR_NUMBERS = re.compile(r"(?:\s*,\s*|\s+)".join([_NUMBER] * 4))


def parse(ground_truth: Any, extra_info: Extra) -> list[Box]:
    """Return the annotated boxes, each with its corners in order. A response may match any one of them."""
    return [annotated_box(box) for box in find_boxes(ground_truth)]


def find_boxes(ground_truth: Any) -> list[Any]:
    """Return each box's four numbers in the order in which they were written. What is no box is returned as it is.

    `{"boxes": [[1, 2, 3, 4], [5, 6, 7, 8]]}` and `(1,2),(3,4) (5,6),(7,8)` both give two boxes.
    """
    if isinstance(ground_truth, str) and "<" in ground_truth:
        ground_truth = _QWEN_TOKENS.sub(" ", unwrap(ground_truth))
    value = read_annotation(ground_truth)
    if isinstance(value, str):
        return [_read_text(value) or value]
    if isinstance(value, dict):
        if any("wh" in str(value.get(key)).lower() for key in ("format", "mode", "bbox_mode", "bbox_format")):
            raise OraRLError(f"{excerpt(value)} gives a width and a height, and not a second corner")
        keys = [key for key in _KEYS if key in value]
        if not keys and all(corner in value for corner in _CORNERS):
            return [[value[corner] for corner in _CORNERS]]
        return [box for key in keys for box in find_boxes(value[key])] or [value]
    if not (isinstance(value, list) and value and _holds_numbers(value[0])):
        return [value]
    if len(value) % 2 == 0 and all(map(_is_corner, value)):
        boxes = [[*first, *second] for first, second in zip(value[::2], value[1::2], strict=True)]
        # The corners of a polygon turn back, so some of their pairs are no top left and bottom right corner.
        return boxes if len(boxes) == 1 or all(map(_is_upright, boxes)) else [value]
    return [box for item in value for box in find_boxes(item)]


def _holds_numbers(item: Any) -> bool:
    return isinstance(item, list | dict) or (isinstance(item, str) and item.count(",") > 2)


def _is_upright(box: list[Any]) -> bool:
    x1, y1, x2, y2 = annotated_numbers(box, 4)
    return x1 < x2 and y1 < y2


def _is_corner(item: Any) -> bool:
    return isinstance(item, list) and len(item) == 2 and not _holds_numbers(item[0])


def score(response: str, boxes: list[Box]) -> float:
    answer = _read_box(response)
    return 0.0 if answer is None else max(box_iou(answer, box) for box in boxes)


def measure(response: str, boxes: list[Box]) -> dict[str, float]:
    iou = score(response, boxes)
    return {"Acc@0.5": reaches(iou, 0.5), "mIoU": iou, VIOLATIONS: _read_box(response) is None}


def _read_box(response: str) -> Box | None:
    if (answer := formats.read_answer(response)) is not None:
        value = _read_text(answer) or _first_box(formats.read_strict_json(answer))
    else:
        value = _read_fence(response.rpartition(formats.END_THINK)[2].strip())
    try:
        return answered_box(value)
    except ValueError:
        return None


def store(boxes: list[Box]) -> str:
    return formats.write_json(boxes[0] if len(boxes) == 1 else boxes)


def oracle(boxes: list[Box]) -> str:
    return formats.write_answer(formats.write_json([{"bbox_2d": boxes[0]}]))


_EXAMPLE = oracle([(90, 40, 520, 760)])
_INSTRUCTION = f"Find this in the image. {COORDINATES} Give its box, x1, y1, x2, y2, as in {_EXAMPLE}"


def _first_box(value: Any) -> Any:
    """Descend to a response's first box: `[{"bbox_2d": [[1, 2, 3, 4], [5, 6, 7, 8]]}]` gives `[1, 2, 3, 4]`."""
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
    instruction=lambda boxes: _INSTRUCTION,
    store=store,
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
    coordinates=lambda boxes: [number for box in boxes for number in box],
    merge=lambda known, others: add_new_targets(known, others, box_iou),
)
