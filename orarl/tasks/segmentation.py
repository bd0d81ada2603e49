"""Segmentation is answered as a prompt for a mask model: a box, three points in the object and three outside it."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from orarl.errors import OraRLError, excerpt
from orarl.tasks import geometry
from orarl.tasks.annotations import read_annotation
from orarl.tasks.formats import read_json_answer, write_answer, write_json
from orarl.tasks.geometry import Box, Point, box_iou
from orarl.tasks.masks import Masks, read_masks
from orarl.tasks.numbers import read_seconds
from orarl.tasks.task import VIOLATIONS, Extra, Task, reaches

_POINTS = 3
# These are the percentages of the score for the box, the time, the positive points and the negative points.
_IMAGE_WEIGHTS = (50, 0, 25, 25)
_VIDEO_WEIGHTS = (35, 10, 40, 15)
_POINT_SPREAD = 50  # in coordinates
_TIME_SPREAD = 2  # in seconds
_CAP_WITHOUT_POSITIVES = 0.1  # the highest score if no positive point lies in the mask
_CAP_WITH_POOR_BOX = 0.2
_POOR_BOX_IOU = 0.1
_APART = 10  # Without loopholes, points that are nearer to each other than this count as one.


@dataclass(frozen=True)
class Segment:
    box: Box
    positives: list[Point]
    negatives: list[Point]
    time: float | None = None  # None in an image
    masks: Masks | None = None


def parse(ground_truth: Any, extra_info: Extra) -> Segment:
    value = read_annotation(ground_truth)
    segment = _read_segment(value, geometry.annotated_numbers)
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
    return _weigh(answer, box_iou(answer.box, truth.box), *_nearness_of_parts(answer, truth))


def score_without_loopholes(response: str, truth: Segment) -> float:
    """Pay for the time and the points only as far as the box is right, and for no point that says nothing.

    Under the published formula, negative points in the corners and a large box earn over half of the score anywhere.
    """
    answer = _read_answer(response, truth)
    if answer is None or not _is_in_video(answer, truth):
        return 0.0
    if truth.masks is None:
        iou = box_iou(answer.box, truth.box)
        return iou * _weigh(answer, 1, *_nearness_of_parts(answer, truth))
    mask = truth.masks.at(answer.time or 0)
    if mask is None or (tight_box := mask.tight_box()) is None:
        return 0.0
    positives = _informative(answer.positives, truth.positives)
    negatives = _informative(answer.negatives, truth.negatives)
    inside = mask.are_inside([*positives, *negatives])
    shares = inside[: len(positives)].count(True) / _POINTS, inside[len(positives) :].count(False) / _POINTS
    return min(box_iou(answer.box, tight_box) * _weigh(answer, 1, 1, *shares), _score_on_mask(answer, truth.masks))


def measure(response: str, truth: Segment) -> dict[str, float]:
    answer = _read_answer(response, truth)
    box: Box | None = truth.box
    if answer is not None and truth.masks is not None:
        mask = truth.masks.at(answer.time or 0)
        box = mask.tight_box() if mask else None
    iou = box_iou(answer.box, box) if answer and box else 0.0
    return {"box_mIoU": iou, "box_Acc@0.5": reaches(iou, 0.5), VIOLATIONS: answer is None}


def store(segment: Segment) -> str:
    time = {} if segment.time is None else {"time": segment.time}
    points = {"positive_points": segment.positives, "negative_points": segment.negatives}
    return write_json({**time, "boxes": segment.box, **points})


def oracle(segment: Segment) -> str:
    return write_answer(store(segment))


def instruction(segment: Segment) -> str:
    positives: list[Point] = [(300, 200), (310, 420), (280, 640)]
    negatives: list[Point] = [(110, 60), (500, 70), (505, 740)]
    example = Segment((90, 40, 520, 760), positives, negatives, None if segment.time is None else 2.5)
    moment = "" if segment.time is None else "a time in seconds at which it is visible and, at that time, "
    return (
        f"Segment this. {geometry.COORDINATES} Give {moment}its box, x1, y1, x2, y2, three points on it and three "
        f"points off it, as in {oracle(example)}"
    )


def _read_answer(response: str, truth: Segment) -> Segment | None:
    def read(value: Any) -> Segment:
        segment = _read_segment(value, geometry.answered_numbers)
        if truth.time is None:
            return segment
        return replace(segment, time=geometry.answered_numbers([value.get("time")], 1)[0])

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
    iou = box_iou(answer.box, tight_box)
    inside = mask.are_inside([*answer.positives, *answer.negatives])
    right_positives = inside[:_POINTS].count(True)
    right_negatives = inside[_POINTS:].count(False)
    total = _weigh(answer, iou, 1, right_positives / _POINTS, right_negatives / _POINTS)
    if not right_positives:
        return min(total, _CAP_WITHOUT_POSITIVES)
    return min(total, _CAP_WITH_POOR_BOX) if iou < _POOR_BOX_IOU else total


def _is_in_video(answer: Segment, truth: Segment) -> bool:
    seconds = truth.masks.seconds if truth.masks else None
    return answer.time is None or 0 <= answer.time <= max(seconds or math.inf, truth.time or 0)


def _informative(answered: list[Point], annotated: list[Point]) -> list[Point]:
    """Return the points that lie in the image and apart from the earlier ones. The annotation sets the standard."""
    apart = min(_APART, *itertools.starmap(math.dist, itertools.combinations(annotated, 2)))
    kept: list[Point] = []
    for point in answered:
        is_in_image = point in annotated or 0 <= min(point) <= max(point) <= geometry.SCALE
        if is_in_image and all(math.dist(point, other) >= apart for other in kept):
            kept.append(point)
    return kept


def _nearness_of_parts(answer: Segment, truth: Segment) -> tuple[float, float, float]:
    time = math.exp(-abs((answer.time or 0) - (truth.time or 0)) / _TIME_SPREAD)
    return time, _nearness(answer.positives, truth.positives), _nearness(answer.negatives, truth.negatives)


def _nearness(answered: list[Point], annotated: list[Point]) -> float:
    """Return a Gaussian of the points' mean distance under their best pairing: 1 at 0, and 0.61 at 50."""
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
    score_without_loopholes=score_without_loopholes,
    unmeasured="cIoU and J&F need SAM2's masks of the answers. Given instead are the box's IoU and the reward.",
    last_second=lambda segment: segment.time,
    coordinates=lambda segment: [*segment.box, *itertools.chain(*segment.positives, *segment.negatives)],
)
