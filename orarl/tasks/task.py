"""What a task family consists of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

Extra = Mapping[str, Any]  # a row's `extra_info`
VIOLATIONS = "format_violations"


def reaches(overlap: float, threshold: float) -> float:
    """1 or 0. An overlap that is the threshold, but for rounding, reaches it."""
    return float(overlap >= threshold - 1e-9)


@dataclass(frozen=True)
class Task:
    parse: Callable[[Any, Extra], Any]  # ground truth to annotation; ValueError if unusable
    score: Callable[[str, Any], float]  # (response, annotation) to [0, 1]
    oracle: Callable[[Any], str]  # annotation to the response that earns full score
    instruction: Callable[[Any], str]  # annotation to what the prompt must say about the answer's format
    store: Callable[[Any], str] | None = None  # annotation to the ground truth in prepared data; else it stands as is
    aliases: tuple[str, ...] = ()  # in the form that `names.normalise` gives
    needs_media: bool = False
    last_second: Callable[[Any], float | None] = lambda annotation: None  # the clip must be this long
    coordinates: Callable[[Any], list[float]] | None = None  # of its boxes and points
    measure: Callable[[str, Any], dict[str, float]] = lambda response, annotation: {}  # its field's metrics, of a row
    unmeasured: str = ""  # a sentence on the published metrics that those lack
