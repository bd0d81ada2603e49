"""Two generated tasks for a two-layer model, and their reward function."""

import random
from collections.abc import Callable
from typing import Any

from orarl.tasks.geometry import span_iou

LENGTH, LETTERS, DIGITS = 10, "abcd", 6
WORDS = [*map(str, range(LENGTH + 1)), *LETTERS, "?"]

Example = tuple[str, str]  # a question and its answer


def find_span(rng: random.Random) -> Example:
    """`a a c c c b ... ? c` is answered `2 5`."""
    cuts, letters = [0, *sorted(rng.sample(range(1, LENGTH), 3)), LENGTH], rng.sample(LETTERS, 4)
    line = [letter for letter, start, end in zip(letters, cuts, cuts[1:], strict=False) for _ in range(start, end)]
    asked = rng.randrange(len(letters))
    return " ".join([*line, "?", letters[asked]]), f"{cuts[asked]} {cuts[asked + 1]}"


def sort_digits(rng: random.Random) -> Example:
    """`4 7 0 4 9 1` is answered `0 1 4 4 7 9`."""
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
