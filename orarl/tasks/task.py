"""What a task family consists of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Task:
    parse: Callable[[Any, Mapping[str, Any]], Any]  # (ground truth, extra_info) to annotation; ValueError if unusable
    score: Callable[[str, Any], float]  # (response, annotation) to [0, 1]
    oracle: Callable[[Any], str]  # annotation to the response that earns full score
    instruction: str = ""  # what a prompt must say about the answer's format
