"""Temporal grounding: when, in seconds, does the queried event happen? The reward is the spans' IoU."""

import re
from collections.abc import Mapping
from typing import Any

from orarl.errors import OraRLError, excerpt
from orarl.tasks.formats import read_annotation, read_answer, read_number, read_strict_json, write_answer, write_number
from orarl.tasks.task import Task

Span = tuple[float, float]

INSTRUCTION = "Reply as <answer>start to end</answer>."

_SECONDS = r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_ANSWER = re.compile(rf"{_SECONDS}\s+(?:to|and)\s+{_SECONDS}")
_ANNOTATION = re.compile(rf"{_SECONDS}\s*(?:to|and|[-\u2013\u2014])\s*{_SECONDS}", re.IGNORECASE)


def parse(ground_truth: Any, extra_info: Mapping[str, Any]) -> list[Span]:
    """The annotated windows, each put in order."""
    value = read_annotation(ground_truth)
    if isinstance(value, dict):
        value = value["time"] if "time" in value else [value.get("start"), value.get("end")]
    if isinstance(value, str) and (match := _ANNOTATION.fullmatch(value.strip())):
        value = list(match.groups())
    windows = value if isinstance(value, list) and value and isinstance(value[0], list) else [value]
    if not all(isinstance(window, list) and len(window) == 2 for window in windows):
        raise OraRLError(f"{excerpt(ground_truth)} is not a span such as [3, 7.5], '3 to 7.5' or [[0, 2], [5, 9]]")
    spans = [(min(times), max(times)) for times in ([read_number(time) for time in window] for window in windows)]
    if min(start for start, _ in spans) < 0:
        raise OraRLError(f"{excerpt(ground_truth)} has a negative time")
    return spans


def score(response: str, windows: list[Span]) -> float:
    span = _read_span(response)
    return 0.0 if span is None else max(span_iou(span, window) for window in windows)


def oracle(windows: list[Span]) -> str:
    return write_answer(" to ".join(map(write_number, windows[0])))


def span_iou(first: Span, second: Span) -> float:
    """Overlap over union. Identical spans give 1, even empty ones."""
    if first == second:
        return 1.0
    overlap = min(first[1], second[1]) - max(first[0], second[0])
    return overlap / (max(first[1], second[1]) - min(first[0], second[0])) if overlap > 0 else 0.0


def _read_span(response: str) -> Span | None:
    answer = read_answer(response) or ""
    if match := _ANSWER.fullmatch(answer):
        times = list(match.groups())
    else:
        value = read_strict_json(answer)
        times = value.get("time", []) if isinstance(value, dict) else []
        if not isinstance(times, list) or any(isinstance(time, str) for time in times):
            return None
    try:
        start, end = map(read_number, times)
    except ValueError:
        return None
    return (start, end) if 0 <= start <= end else None


TASK = Task(parse, score, oracle, INSTRUCTION)
