"""Defines what a task family consists of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

Extra = Mapping[str, Any]  # a sample's `extra_info`
VIOLATIONS = "format_violations"
FULL_SCORE = 1 - 1e-6
AGREEING_OVERLAP = 0.5  # Two spans, boxes or masks with this score against each other show the same target.


def reaches(overlap: float, threshold: float) -> float:
    """Return 1 if the overlap is at least the threshold, allowing for rounding errors, and otherwise 0."""
    return float(overlap >= threshold - 1e-9)


def add_new_targets(known: list[Any], others: list[Any], iou: Callable[[Any, Any], float]) -> list[Any]:
    """Join two lists of spans or boxes. One with an IoU of 0.5 with a known one is the same target, drawn again."""
    return [*known, *(other for other in others if all(iou(other, target) < AGREEING_OVERLAP for target in known))]


@dataclass(frozen=True)
class Task:
    """The functions of one task. `parse` reads the annotation from a sample, and all the others take its result."""

    parse: Callable[[Any, Extra], Any]  # raises ValueError for an unusable ground truth
    score: Callable[[str, Any], float]  # gives a response its score in [0, 1]
    oracle: Callable[[Any], str]  # writes the response that earns the full score
    instruction: Callable[[Any], str]  # writes what the prompt must say about the answer's format
    store: Callable[[Any], str] | None = None  # writes the ground truth for prepared data; None keeps it as given
    aliases: tuple[str, ...] = ()  # other names, in the form that `normalise_name` gives
    needs_media: bool = False
    last_second: Callable[[Any], float | None] = lambda annotation: None  # gives the length that the video needs
    coordinates: Callable[[Any], list[float]] | None = None  # lists the coordinates of all boxes and points
    merge: Callable[[Any, Any], Any] | None = None  # joins two annotations of one prompt, where either may be right
    # Scores as `score` does, but without the published formula's loopholes. None means that we know of none.
    score_without_loopholes: Callable[[str, Any], float] | None = None
    measure: Callable[[str, Any], dict[str, float]] = lambda response, annotation: {}  # gives the field's own metrics
    unmeasured: str = ""  # a sentence on the published metrics that `measure` lacks

    def choose_score(self, closes_loopholes: bool) -> Callable[[str, Any], float]:
        return self.score_without_loopholes if closes_loopholes and self.score_without_loopholes else self.score
