"""Reads spans, boxes and points, measures their overlap, and converts pixels or fractions to thousandths.

The `annotated_` functions read annotations: they accept numbers written as text, and put the ends in order. The
`answered_` functions read a response's JSON, and accept only numbers. Both raise OraRLError for anything else.
"""

import math
from typing import Any, Literal

from orarl.errors import OraRLError, excerpt
from orarl.tasks.numbers import read_number, read_seconds

Span = tuple[float, float]
Point = tuple[float, float]
Box = tuple[float, float, float, float]  # x1, y1, x2, y2

SCALE = 1000
COORDINATES = f"Coordinates run from 0 to {SCALE}, from the top left corner."
_LARGEST = 1e12  # An annotated coordinate may be no larger, so that no area overflows.
Unit = Literal["thousandths", "fractions", "pixels", "pixels-xywh"]


def annotated_span(value: Any) -> Span:
    if not (isinstance(value, list) and len(value) == 2):
        raise OraRLError(f"{excerpt(value)} is not a span such as [3, 7.5], '3 to 7.5' or [[0, 2], [5, 9]]")
    start, end = sorted(map(read_seconds, value))
    return start, end


def answered_span(value: Any) -> Span:
    start, end = answered_numbers(value, 2)
    if not 0 <= start <= end:
        raise OraRLError("the span is reversed or negative")
    return start, end


def annotated_numbers(value: Any, count: int, what: str = "") -> list[float]:
    if isinstance(value, list) and len(value) == count:
        numbers = [read_number(item) for item in value]
        if max(map(abs, numbers)) <= _LARGEST:
            return numbers
    raise OraRLError(f"{excerpt(value)} is not {what or f'{count} numbers'}")


def answered_numbers(value: Any, count: int) -> list[float]:
    if isinstance(value, list) and len(value) == count and all(type(x) is float and math.isfinite(x) for x in value):
        return value
    raise OraRLError(f"it is not {count} numbers")


def annotated_box(value: Any) -> Box:
    return sort_corners(annotated_numbers(value, 4, "a box such as [x1, y1, x2, y2]"))


def answered_box(value: Any) -> Box:
    x1, y1, x2, y2 = answered_numbers(value, 4)
    return x1, y1, x2, y2


def sort_corners(box: Any) -> Box:
    x1, y1, x2, y2 = box
    return min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)


def span_iou(first: Span, second: Span) -> float:
    """Return the intersection over the union. Identical spans give 1, even empty ones."""
    if first == second:
        return 1.0
    overlap = min(first[1], second[1]) - max(first[0], second[0])
    return overlap / (max(first[1], second[1]) - min(first[0], second[0])) if overlap > 0 else 0.0


def box_iou(first: Box, second: Box) -> float:
    """Return the intersection over the union. Identical boxes give 1, even empty ones. An inverted box gives 0."""
    if first == second:
        return 1.0
    width = min(first[2], second[2]) - max(first[0], second[0])
    height = min(first[3], second[3]) - max(first[1], second[1])
    overlap = width * height
    if width <= 0 or overlap <= 0:
        return 0.0
    areas = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (first, second))
    return min(overlap / (areas - overlap), 1.0)


def rescale(value: Any, width: float, height: float, has_sizes: bool = False) -> Any:
    """Return an annotation with each box and point in thousandths. `has_sizes` reads boxes as x, y, width, height.

    In an image of 200 by 100, {"time": [1, 2], "box": [20, 10, 100, 50]} keeps its time and gets [100, 100, 500, 500].
    """
    if isinstance(value, dict):
        return {key: item if key == "time" else rescale(item, width, height, has_sizes) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    if len(value) not in (2, 4) or isinstance(value[0], list | dict):
        return [rescale(item, width, height, has_sizes) for item in value]
    numbers = annotated_numbers(value, len(value), "a box or a point")
    if has_sizes and len(numbers) == 4:
        numbers[2:] = numbers[0] + numbers[2], numbers[1] + numbers[3]
    return [round(number * SCALE / side) for number, side in zip(numbers, (width, height) * 2, strict=False)]


def from_pixels(box: Any, width: float, height: float) -> list[int]:
    """Return the corners, in thousandths, of the part of a box (x, y, width, height) that is in the image."""
    numbers = annotated_numbers(box, 4, "a box of x, y, width and height")
    return [min(max(number, 0), SCALE) for number in rescale(numbers, width, height, has_sizes=True)]
