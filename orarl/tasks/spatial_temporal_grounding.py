"""Spatial-temporal grounding: when does the event happen, and where is its subject at each of those seconds?"""

from statistics import fmean
from typing import Any, NamedTuple

from orarl.errors import OraRLError, excerpt
from orarl.tasks import tracking
from orarl.tasks.annotations import read_annotation
from orarl.tasks.formats import read_json_answer, write_answer, write_json
from orarl.tasks.geometry import COORDINATES, Span, annotated_box, annotated_span, answered_box, answered_span, span_iou
from orarl.tasks.task import VIOLATIONS, Extra, Task


class Tube(NamedTuple):
    span: Span
    track: tracking.Track


def parse(ground_truth: Any, extra_info: Extra) -> Tube:
    value = read_annotation(ground_truth)
    if not (isinstance(value, dict) and "time" in value):
        raise OraRLError(f"{excerpt(ground_truth)} needs a `time` and `boxes`, as in {store(_EXAMPLE)}")
    span = annotated_span(value["time"])
    if isinstance(value.get("boxes"), list):  # A list has one box for each second from the start of the span.
        value = {"boxes": dict(enumerate(value["boxes"], round(span[0])))}
    return Tube(span, tracking.read_track(value, annotated_box))


def score(response: str, tube: Tube) -> float:
    """Return 0.2 times the spans' IoU plus 0.8 times the boxes' mean IoU."""
    metrics = measure(response, tube)
    return (metrics["tIoU"] + 4 * metrics["sIoU"]) / 5


def score_without_loopholes(response: str, tube: Tube) -> float:
    """Pay for the boxes only as far as the span is right. Otherwise a box at every second earns 0.8 with any span."""
    metrics = measure(response, tube)
    return metrics["tIoU"] * (1 + 4 * metrics["sIoU"]) / 5


def measure(response: str, tube: Tube) -> dict[str, float]:
    answer = read_json_answer(response, _read_tube)
    when = span_iou(answer.span, tube.span) if answer else 0.0
    where = fmean(tracking.ious_by_second(answer.track, tube.track)) if answer else 0.0
    return {"tIoU": when, "sIoU": where, "mIoU": (when + where) / 2, VIOLATIONS: answer is None}


def store(tube: Tube) -> str:
    return write_json({"time": tube.span, "boxes": dict(sorted(tube.track.items()))})


def oracle(tube: Tube) -> str:
    return write_answer(store(tube))


def _read_tube(value: Any) -> Tube:
    track = tracking.read_track(value, answered_box)
    return Tube(answered_span(value.get("time")), track)


_EXAMPLE = Tube((1, 2.4), tracking.EXAMPLE)
_INSTRUCTION = (
    f"When and where does this happen in the video? {COORDINATES} Give its start and end in seconds, and its "
    f"subject's box, x1, y1, x2, y2, at each whole second in between, as in {oracle(_EXAMPLE)}"
)

TASK = Task(
    parse,
    score,
    oracle,
    instruction=lambda tube: _INSTRUCTION,
    store=store,
    aliases=(
        "stvg",
        "video grounding",
        "spatio temporal grounding",
        "spatiotemporal grounding",
        "video spatial temporal grounding",
    ),
    needs_media=True,
    measure=measure,
    score_without_loopholes=score_without_loopholes,
    last_second=lambda tube: max(tube.span[1], max(tube.track) - 1),
    coordinates=lambda tube: tracking.coordinates(tube.track),
)
