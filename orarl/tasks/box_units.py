"""Converts boxes and points from pixels or fractions to thousandths of the image."""

from typing import Any, Literal

from orarl.tasks.geometry import SCALE, annotated_numbers

Unit = Literal["thousandths", "fractions", "pixels", "pixels-xywh"]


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
