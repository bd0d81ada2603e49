"""Tracking: where is the object at each second? The score is the mean IoU over the annotated seconds."""

import re
from collections.abc import Callable
from statistics import fmean
from typing import Any

from orarl.errors import OraRLError, excerpt
from orarl.tasks.annotations import read_annotation
from orarl.tasks.formats import read_json_answer, write_answer, write_json
from orarl.tasks.geometry import COORDINATES, Box, annotated_box, answered_box, box_iou
from orarl.tasks.task import VIOLATIONS, Extra, Task, reaches

Track = dict[int, Box]  # the box at each second

EXAMPLE: Track = {1: (90, 40, 520, 760), 2: (110, 40, 545, 770)}
_SECOND = re.compile(r"([0-9]{1,9})(?:\.0+)?")


def parse(ground_truth: Any, extra_info: Extra) -> Track:
    return read_track(read_annotation(ground_truth), annotated_box)


def score(response: str, track: Track) -> float:
    return fmean(ious_by_second(_read_answer(response) or {}, track))


def measure(response: str, track: Track) -> dict[str, float]:
    """Return the average overlap, and the shares of seconds whose overlap is strictly above each threshold."""
    answer = _read_answer(response)
    overlaps = ious_by_second(answer or {}, track)
    rates = {f"SR@{least}": fmean(1 - reaches(least, iou) for iou in overlaps) for least in (0.5, 0.75)}
    return {"AO": fmean(overlaps), **rates, VIOLATIONS: answer is None}


def store(track: Track) -> str:
    return write_json({"boxes": dict(sorted(track.items()))})


def oracle(track: Track) -> str:
    return write_answer(store(track))


def instruction(track: Track) -> str:
    return (
        f"Track this object. {COORDINATES} Give its box, x1, y1, x2, y2, at each second from {min(track)} to "
        f"{max(track)}, as in {oracle(EXAMPLE)}"
    )


def read_track(value: Any, read_box: Callable[[Any], Box]) -> Track:
    boxes = value.get("boxes") if isinstance(value, dict) else None
    if not (isinstance(boxes, dict) and boxes):
        raise OraRLError(f"it needs `boxes` by whole second, as in {store(EXAMPLE)}")
    track = {}
    for key, box in boxes.items():
        if not (match := _SECOND.fullmatch(str(key))):
            raise OraRLError(f"the key {excerpt(key)} of `boxes` is not a whole second")
        track[int(match[1])] = read_box(box)
    if len(track) < len(boxes):
        raise OraRLError("`boxes` has a second twice")
    return track


def ious_by_second(answer: Track, track: Track) -> list[float]:
    """Return the IoU at each annotated second. A second that the answer lacks gives 0, and extra ones are ignored."""
    return [box_iou(answer[second], box) if second in answer else 0.0 for second, box in track.items()]


def _read_answer(response: str) -> Track | None:
    return read_json_answer(response, lambda value: read_track(value, answered_box))


def coordinates(track: Track) -> list[float]:
    return [number for box in track.values() for number in box]


TASK = Task(
    parse,
    score,
    oracle,
    instruction,
    store,
    aliases=("video tracking", "object tracking", "single object tracking", "sot"),
    needs_media=True,
    measure=measure,
    unmeasured="GOT-10k's own figures are over every frame. These are over a sequence's annotated seconds.",
    last_second=lambda track: max(track) - 1,  # Seconds count from 1, so second N begins at time N - 1.
    coordinates=coordinates,
)
