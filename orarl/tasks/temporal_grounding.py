"""Temporal grounding: when, in seconds, does the queried event happen? The score is the spans' IoU."""

import re
from typing import Any

from orarl.errors import OraRLError, excerpt
from orarl.tasks.annotations import read_annotation
from orarl.tasks.formats import read_answer, read_strict_json, write_answer, write_json
from orarl.tasks.geometry import Span, annotated_span, answered_span, span_iou
from orarl.tasks.numbers import UNSIGNED, write_number
from orarl.tasks.task import VIOLATIONS, Extra, Task, add_new_targets, reaches

_ANSWER = re.compile(rf"({UNSIGNED})\s+(?:to|and)\s+({UNSIGNED})")
_TIME = r"([0-9.][0-9.:,]*(?: ?s(?:ec(?:ond)?s?)?)?)"
_RANGE = re.compile(rf"(?:from |between )?{_TIME}\s*(?:to|and|-+>|[-~\u2013\u2014])\s*{_TIME}", re.IGNORECASE)
_PAIR = re.compile(r"([0-9.:]+s?)\s*[,;]\s*([0-9.:]+s?)|([0-9.:,]+s?)\s*;\s*([0-9.:,]+s?)")
_AMBIGUOUS_PAIR = re.compile(r"[0-9]+,[0-9]{3}(?:\.[0-9]*)?|[0-9]+,0[0-9.]+")  # It may be one number.
_IN_BRACKETS = re.compile(r"(?<![^\s,;-])\[([^][]*)\]")
_BETWEEN_RANGES = re.compile(r"[;\n]|, ")


def parse(ground_truth: Any, extra_info: Extra) -> list[Span]:
    """Return the annotated spans, each with its ends in order. A response may match any one of them."""
    value = read_annotation(ground_truth)
    is_several = isinstance(value, list) and bool(value) and (isinstance(value[0], list | dict) or _is_range(value[0]))
    return [annotated_span(span) for item in (value if is_several else [value]) for span in _find_spans(item)]


def _find_spans(value: Any) -> list[Any]:
    """Return the pairs of ends in an object, a text or a list. What is none of these is returned for its error."""
    if isinstance(value, dict):
        if str(value.get("unit", value.get("units", "s"))).lower() not in ("s", "sec", "second", "seconds"):
            raise OraRLError(f"the times of {excerpt(value)} are not in seconds")
        value = value["time"] if "time" in value else [value.get("start"), value.get("end")]
    if not isinstance(value, str):
        return value if isinstance(value, list) and value and isinstance(value[0], list) else [value]
    text = _IN_BRACKETS.sub(r"\1", value.strip())
    if (match := _PAIR.fullmatch(text)) and not _AMBIGUOUS_PAIR.fullmatch(text):
        return [[end for end in match.groups() if end]]
    ranges = [_RANGE.fullmatch(part.strip()) for part in _BETWEEN_RANGES.split(text)]
    return [list(match.groups()) for match in ranges if match] if all(ranges) else [value]


def _is_range(value: Any) -> bool:
    return isinstance(value, str) and _RANGE.fullmatch(value.strip()) is not None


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
    merge=lambda known, others: add_new_targets(known, others, span_iou),
    last_second=lambda spans: max(end for _, end in spans),
)
