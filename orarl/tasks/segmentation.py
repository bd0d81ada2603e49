"""Segmentation, answered as a prompt for a mask model: a box, three points in the object and three outside it."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from orarl.errors import OraRLError, excerpt
from orarl.tasks import geometry
from orarl.tasks.formats import read_annotation, read_json_answer, write_answer, write_json
from orarl.tasks.geometry import Box, Point, box_iou
from orarl.tasks.masks import Masks, read_masks
from orarl.tasks.numbers import read_seconds
from orarl.tasks.task import VIOLATIONS, Extra, Task, reaches

_POINTS = 3
# Percent of the reward for the box, the time, the positive points and the negative points.
_IMAGE_WEIGHTS, _VIDEO_WEIGHTS = (50, 0, 25, 25), (35, 10, 40, 15)
_POINT_SPREAD, _TIME_SPREAD = 50, 2
_CAP_WITHOUT_POSITIVES, _CAP_WITHOUT_BOX, _POOR_BOX = 0.1, 0.2, 0.1


@dataclass(frozen=True)
class Segment:
    box: Box
    positives: list[Point]
    negatives: list[Point]
    time: float | None = None  # None in an image
    masks: Masks | None = None


def parse(ground_truth: Any, extra_info: Extra) -> Segment:
    value = read_annotation(ground_truth)
    segment = _read_segment(
        value, lambda numbers, count: geometry.annotated_numbers(numbers, count, f"{count} numbers")
    )
    modality = extra_info.get("data_type")
    modality = modality.strip().lower() if isinstance(modality, str) else ""
    is_video = modality == "video" if modality in ("image", "video") else "time" in value
    if is_video and "time" not in value:
        raise OraRLError(f"{excerpt(ground_truth)} has no `time`, which a video's segmentation needs")
    masks = read_masks(extra_info)
    if masks is not None and len(masks.frames) > 1 and not is_video:
        raise OraRLError(f"an image's segmentation has {len(masks.frames)} masks")
    return replace(segment, time=read_seconds(value["time"]) if is_video else None, masks=masks)


def score(response: str, truth: Segment) -> float:
    if (answer := _read_answer(response, truth)) is None:
        return 0.0
    if truth.masks is not None:
        return _score_on_mask(answer, truth.masks)
    time = math.exp(-abs((answer.time or 0) - (truth.time or 0)) / _TIME_SPREAD)
    points = _nearness(answer.positives, truth.positives), _nearness(answer.negatives, truth.negatives)
    return _weigh(answer, box_iou(answer.box, truth.box), time, *points)


def measure(response: str, truth: Segment) -> dict[str, float]:
    answer = _read_answer(response, truth)
    box: Box | None = truth.box
    if answer is not None and truth.masks is not None:
        box = mask.tight_box() if (mask := truth.masks.at(answer.time or 0)) else None
    iou = box_iou(answer.box, box) if answer and box else 0.0
    return {"box_mIoU": iou, "box_Acc@0.5": reaches(iou, 0.5), VIOLATIONS: answer is None}


def store(segment: Segment) -> str:
    time = {} if segment.time is None else {"time": segment.time}
    points = {"positive_points": segment.positives, "negative_points": segment.negatives}
    return write_json({**time, "boxes": segment.box, **points})


def oracle(segment: Segment) -> str:
    return write_answer(store(segment))


def instruction(segment: Segment) -> str:
    positives, negatives = [(300.0, 200.0), (310, 420), (280, 640)], [(110.0, 60.0), (500, 70), (505, 740)]
    example = Segment((90, 40, 520, 760), positives, negatives, None if segment.time is None else 2.5)
    moment = "" if segment.time is None else "a time in seconds at which it is visible and, at that time, "
    return (
        f"Segment this. {geometry.COORDINATES} Give {moment}its box, x1, y1, x2, y2, three points on it and three "
        f"points off it, as in {oracle(example)}"
    )


def _read_answer(response: str, truth: Segment) -> Segment | None:
    def read(value: Any) -> Segment:
        segment = _read_segment(value, geometry.answered_numbers)
        [time] = [None] if truth.time is None else geometry.answered_numbers([value.get("time")], 1)
        return replace(segment, time=time)

    return read_json_answer(response, read)


def _read_segment(value: Any, read_numbers: Callable[[Any, int], list[float]]) -> Segment:
    if not (isinstance(value, dict) and "boxes" in value):
        raise OraRLError("it needs `boxes`, `positive_points` and `negative_points`")

    def read_points(key: str) -> list[Point]:
        if not (isinstance(value.get(key), list) and len(value[key]) == _POINTS):
            raise OraRLError(f"`{key}` must hold exactly {_POINTS} points")
        return [(x, y) for x, y in (read_numbers(point, 2) for point in value[key])]

    boxes = value["boxes"]
    box = read_numbers(boxes[0] if isinstance(boxes, list) and len(boxes) == 1 else boxes, 4)
    return Segment(geometry.sort_corners(box), read_points("positive_points"), read_points("negative_points"))


def _score_on_mask(answer: Segment, masks: Masks) -> float:
    mask = masks.at(answer.time or 0)
    if mask is None or (tight_box := mask.tight_box()) is None:
        return 0.0
    inside = mask.are_inside([*answer.positives, *answer.negatives])
    box, positives, negatives = box_iou(answer.box, tight_box), sum(inside[:_POINTS]), _POINTS - sum(inside[_POINTS:])
    cap = _CAP_WITHOUT_POSITIVES if not positives else _CAP_WITHOUT_BOX if box < _POOR_BOX else 1.0
    return min(_weigh(answer, box, 1, positives / _POINTS, negatives / _POINTS), cap)


def _nearness(answered: list[Point], annotated: list[Point]) -> float:
    """A Gaussian of the mean distance, under the best pairing."""
    distance = min(sum(map(math.dist, order, annotated)) for order in itertools.permutations(answered)) / _POINTS
    return math.exp(-distance * distance / (2 * _POINT_SPREAD**2))


def _weigh(answer: Segment, *parts: float) -> float:
    weights = _IMAGE_WEIGHTS if answer.time is None else _VIDEO_WEIGHTS
    return sum(weight * part for weight, part in zip(weights, parts, strict=True)) / 100


TASK = Task(
    parse,
    score,
    oracle,
    instruction,
    store,
    aliases=("image segmentation", "video segmentation", "referring segmentation", "mask segmentation"),
    needs_media=True,
    measure=measure,
    unmeasured="cIoU and J&F need SAM2's masks of the answers. Given instead are the box's IoU and the reward.",
    last_second=lambda segment: segment.time,
    coordinates=lambda segment: [*segment.box, *itertools.chain(*segment.positives, *segment.negatives)],
)
