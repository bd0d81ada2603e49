"""The generated tasks of the learning benchmark, and their reward function."""

import random
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from orarl.tasks.geometry import span_iou

LENGTH = 10  # of a span's question
TABLE_NAMES, LOOK_UPS = "cdefgh", 5
WORDS = [*map(str, range(LENGTH + 1)), "a", "b", "x", "=", *TABLE_NAMES]

_rng = random.Random(0)
TABLES = {name: _rng.sample(range(10), 10) for name in TABLE_NAMES}
# The starting model has learnt a wrong value for four entries in ten, and gives it four times in five.
MISTAKES = {
    (name, digit): (TABLES[name][digit] + _rng.randrange(1, 10)) % 10
    for name in TABLE_NAMES
    for digit in _rng.sample(range(10), 4)
}
FEW_MISTAKES = dict(list(MISTAKES.items())[::2])  # those of a stronger starting model
_BELIEVED = 0.8


class Example(NamedTuple):
    question: str
    answer: str
    solution: str = ""  # the working and the answer


def find_span(rng: random.Random) -> Example:
    """`a b x x x b a a b a` is answered `2 5`."""
    start, end = sorted(rng.sample(range(LENGTH + 1), 2))
    question = " ".join("x" if start <= place < end else rng.choice("ab") for place in range(LENGTH))
    return Example(question, f"{start} {end}")


def blur_span(example: Example, rng: random.Random) -> Example:
    """Move each end of the annotated span by up to two places, as a careless annotation would."""
    ends = [min(max(int(end) + rng.randint(-2, 2), 0), LENGTH) for end in example.answer.split()]
    return example._replace(answer=f"{ends[0]} {ends[1]}") if ends[0] < ends[1] else blur_span(example, rng)


def sort_digits(rng: random.Random) -> Example:
    """`4 7 0 4` is answered `0 4 4 7`."""
    digits = rng.choices("0123456789", k=4)
    return Example(" ".join(digits), " ".join(sorted(digits)))


def look_up(rng: random.Random, mistakes: Mapping[tuple[str, int], int] = {}, count: int = LOOK_UPS) -> Example:
    """`3 c f c h d` asks to look 3 up in the table c, the result in f, and so on. `7 1 4 9 2 = 2` is its solution."""
    values, names = [rng.randrange(10)], rng.choices(TABLE_NAMES, k=count)
    for name in names:
        errs = (name, values[-1]) in mistakes and rng.random() < _BELIEVED
        values.append(mistakes[name, values[-1]] if errs else TABLES[name][values[-1]])
    answer = f"= {values[-1]}"
    return Example(" ".join([str(values[0]), *names]), answer, " ".join([*map(str, values[1:]), answer]))


def solve_backwards(example: Example) -> Example:
    """Give the result first and justify it afterwards, as in `2 = d 9 = h 4 = c 1 = f 7 = c 3 = 2`.

    That is right, but a model that writes so must know the result before it has looked anything up.
    """
    start, *names = example.question.split()
    values = [start, *example.solution.split()[: len(names)]]
    steps = [f"= {name} {value}" for name, value in zip(names, values, strict=False)]
    return example._replace(solution=" ".join([values[-1], *reversed(steps), example.answer]))


def name_person(rng: random.Random) -> Example:
    """`Tom walks. Ben sits. Anna eats. Who sits?` is answered `Ben`. This task is for a pretrained model."""
    names = rng.sample(["Tom", "Ben", "Sam", "Anna", "Mary", "John", "Jack", "Paul"], 3)
    actions = rng.sample(["walks", "sits", "eats", "runs", "jumps", "reads", "cooks", "swims", "talks", "sings"], 3)
    facts = " ".join(f"{name} {action}." for name, action in zip(names, actions, strict=True))
    place = rng.randrange(3)
    return Example(f"{facts} Who {actions[place]}?", names[place])


FAMILIES: dict[str, Callable[[random.Random], Example]] = {
    "span": find_span,
    "sorting": sort_digits,
    "look_ups": look_up,
    "person": name_person,
}


def compute_score(data_source: str, solution_str: str, ground_truth: str, **_: Any) -> float:
    """A span earns its IoU, and any other answer all or nothing. Only the end of a chain of look-ups counts."""
    words = solution_str.split()
    if data_source == "look_ups":
        return float(words[-2:] == ground_truth.split())
    if data_source == "person":
        return float(bool(words) and words[0].strip(".,") == ground_truth)
    if data_source == "sorting" or len(words) != 2 or not all(map(str.isdecimal, words)):
        return float(words == ground_truth.split())
    start, end, true_start, true_end = map(int, [*words, *ground_truth.split()])
    return span_iou((start, end), (true_start, true_end))
