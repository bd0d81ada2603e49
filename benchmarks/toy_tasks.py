"""Two generated tasks for a two-layer model, and their reward function."""

import random
from collections.abc import Callable
from typing import Any

from orarl.tasks.geometry import span_iou

LENGTH, DIGITS = 10, 4
WORDS = [*map(str, range(LENGTH + 1)), "a", "b", "x"]

Example = tuple[str, str]  # a question and its answer


def find_span(rng: random.Random) -> Example:
    """`a b x x x b a a b a` is answered `2 5`."""
    start, end = sorted(rng.sample(range(LENGTH + 1), 2))
    return " ".join("x" if start <= place < end else rng.choice("ab") for place in range(LENGTH)), f"{start} {end}"


def sort_digits(rng: random.Random) -> Example:
    """`4 7 0 4` is answered `0 4 4 7`."""
    digits = rng.choices("0123456789", k=DIGITS)
    return " ".join(digits), " ".join(sorted(digits))


TASKS: dict[str, Callable[[random.Random], Example]] = {"span": find_span, "sorting": sort_digits}


def compute_score(data_source: str, solution_str: str, ground_truth: str, **_: Any) -> float:
    """A span earns its IoU, and a sorting all or nothing."""
    words = solution_str.split()
    if data_source == "sorting" or len(words) != 2 or not all(map(str.isdecimal, words)):
        return float(words == ground_truth.split())
    start, end, true_start, true_end = map(int, [*words, *ground_truth.split()])
    return span_iou((start, end), (true_start, true_end))
