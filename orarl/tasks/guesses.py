"""Writes the constant answers with which a model could earn a task's reward without reading its prompts."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import median
from typing import Any

from orarl.tasks.geometry import SCALE, Box, Point, Span
from orarl.tasks.maths.marks import box
from orarl.tasks.registry import TASKS, write_oracle
from orarl.tasks.segmentation import Segment
from orarl.tasks.spatial_temporal_grounding import Tube
from orarl.tasks.task import Extra
from orarl.tasks.tracking import Track

COMMONEST = 3
_COPIED = 12  # annotations that are tried as they are, where hardly any two are equal
_WHOLE_IMAGE: Box = (0, 0, SCALE, SCALE)
_CORNERS: list[Point] = [(0, 0), (SCALE, 0), (0, SCALE)]


def write_guesses(family: str, annotations: Sequence[Any], extra_info: Extra) -> list[str]:
    """Return responses that may score on many of these annotations, of a built-in task and in one sample's format."""
    if family == "math":
        annotations = [annotation._replace(text=box(annotation.answer)) for annotation in annotations]
    oracle = functools.partial(write_oracle, TASKS[family], extra_info=extra_info)
    guesses = find_commonest(map(oracle, annotations))
    if family != "video_qa" and TASKS[family].needs_media:
        made_up = _MADE_UP[family](annotations) if family in _MADE_UP else ()
        guesses += map(oracle, [*made_up, *annotations[:_COPIED]])
    return list(dict.fromkeys(guesses))


def find_commonest(texts: Iterable[str]) -> list[str]:
    return [text for text, _ in Counter(texts).most_common(COMMONEST)]


def _middle(items: Iterable[Sequence[float]]) -> Any:
    return tuple(round(median(numbers), 1) for numbers in zip(*items, strict=True))


def _guess_spans(spans: Sequence[Span]) -> list[Span]:
    return [_middle(spans), (0, _middle(spans)[1]), (0, max(end for _, end in spans))]


def _guess_boxes(boxes: Iterable[Box]) -> list[Box]:
    return [_middle(boxes), _WHOLE_IMAGE]


def _guess_tracks(tracks: Sequence[Track]) -> Iterator[Track]:
    seconds = sorted({second for track in tracks for second in track})
    for guess in _guess_boxes(corners for track in tracks for corners in track.values()):
        yield dict.fromkeys(seconds, guess)


def _guess_tubes(tubes: Sequence[Tube]) -> list[Tube]:
    spans = _guess_spans([tube.span for tube in tubes])
    return [Tube(span, track) for track in _guess_tracks([tube.track for tube in tubes]) for span in spans]


def _guess_segments(segments: Sequence[Segment]) -> Iterator[Segment]:
    times = [segment.time for segment in segments if segment.time is not None]
    centre = _middle(point for segment in segments for point in segment.positives)
    for guess in _guess_boxes(segment.box for segment in segments):
        time = round(median(times), 1) if times else None
        yield replace(segments[0], box=guess, positives=[centre] * 3, negatives=_CORNERS, time=time)


_MADE_UP: dict[str, Callable[[Any], Iterable[Any]]] = {
    "temporal_grounding": lambda annotations: ([span] for span in _guess_spans([spans[0] for spans in annotations])),
    "spatial_grounding": lambda annotations: ([guess] for guess in _guess_boxes(boxes[0] for boxes in annotations)),
    "tracking": _guess_tracks,
    "spatial_temporal_grounding": _guess_tubes,
    "segmentation": _guess_segments,
}
