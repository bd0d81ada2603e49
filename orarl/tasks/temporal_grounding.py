"""Temporal grounding: when, in seconds, does the queried event happen? The score is the spans' IoU."""

import re
from typing import Any

from orarl.errors import OraRLError, excerpt
from orarl.tasks.formats import read_annotation, read_answer, read_strict_json, write_answer, write_json
from orarl.tasks.geometry import Span, annotated_span, answered_span, span_iou
from orarl.tasks.numbers import UNSIGNED, write_number
from orarl.tasks.task import VIOLATIONS, Extra, Task, reaches

_ANSWER = re.compile(rf"({UNSIGNED})\s+(?:to|and)\s+({UNSIGNED})")
_TIME = r"([0-9.][0-9.:,]*(?: ?s(?:ec(?:ond)?s?)?)?)"
_ANNOTATION = re.compile(rf"{_TIME}\s*(?:to|and|-->|[-\u2013\u2014])\s*{_TIME}", re.IGNORECASE)


def parse(ground_truth: Any, extra_info: Extra) -> list[Span]:
    """Return the annotated spans, each with its ends in order. A response may match any one of them."""
    value = read_annotation(ground_truth)
    if isinstance(value, dict):
        value = value["time"] if "time" in value else [value.get("start"), value.get("end")]
    if isinstance(value, str) and (match := _ANNOTATION.fullmatch(value.strip())):
        value = list(match.groups())
    if not (isinstance(value, list) and value):
        raise OraRLError(f"{excerpt(ground_truth)} is not a span such as [3, 7.5], '3 to 7.5' or [[0, 2], [5, 9]]")
    spans = value if isinstance(value[0], list) else [value]
    return [annotated_span(span) for span in spans]


def score(response: str, spans: list[Span]) -> float:
    answer = _read_span(response)
    return 0.0 if answer is None else max(span_iou(answer, span) for span in spans)


def measure(response: str, spans: list[Span]) -> dict[str, float]:
    iou = score(response, spans)
    recalls = {f"R1@{threshold}": reaches(iou, threshold) for threshold in (0.3, 0.5, 0.7)}
    return {"mIoU": iou, **recalls, VIOLATIONS: _read_span(response) is None}


def oracle(spans: list[Span]) -> str:
    return write_answer(" to ".join(map(write_number, spans[0])))


_INSTRUCTION = f"When does this happen in the video? Give its start and end in seconds, as in {oracle([(3, 7.5)])}"


def _read_span(response: str) -> Span | None:
    answer = read_answer(response) or ""
    if match := _ANSWER.fullmatch(answer):
        times = [float(time) for time in match.groups()]
    else:
        value = read_strict_json(answer)
        times = value.get("time", []) if isinstance(value, dict) else []
    try:
        return answered_span(times)
    except ValueError:
        return None


TASK = Task(
    parse,
    score,
    oracle,
    instruction=lambda spans: _INSTRUCTION,
    store=write_json,
    aliases=(
        "temporal",
        "timelens",
        "time lens",
        "moment retrieval",
        "temporal localization",
        "video temporal grounding",
    ),
    needs_media=True,
    measure=measure,
    last_second=lambda spans: max(end for _, end in spans),
)
