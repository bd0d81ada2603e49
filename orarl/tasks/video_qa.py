"""Video QA: a multiple-choice question. The score is 1 for the right letter."""

from typing import Any

from orarl.errors import OraRLError, excerpt
from orarl.tasks.annotations import read_text_annotation
from orarl.tasks.choices import LETTERS, names_several, split_label
from orarl.tasks.formats import read_answer, write_answer
from orarl.tasks.task import VIOLATIONS, Extra, Task


def parse(ground_truth: Any, extra_info: Extra) -> str:
    text = read_text_annotation(ground_truth)
    letter, rest = split_label(text)
    if letter is None:
        raise OraRLError(f"{excerpt(ground_truth)} is neither a letter from A to H nor an option such as 'B. a chair'")
    if rest and names_several(text):
        raise OraRLError(f"{excerpt(ground_truth)} names several options, and the task has one right letter")
    return letter


def score(response: str, letter: str) -> float:
    return float(read_answer(response) in (letter, letter.lower()))


def measure(response: str, letter: str) -> dict[str, float]:
    return {"accuracy": score(response, letter), VIOLATIONS: read_answer(response) not in [*LETTERS, *LETTERS.lower()]}


def oracle(letter: str) -> str:
    return write_answer(letter)


def instruction(letter: str) -> str:
    return f"Give the letter of the right option alone, as in {oracle('C')}"


TASK = Task(
    parse,
    score,
    oracle,
    instruction,
    store=str,
    aliases=(
        "video qa mc",
        "video question answering",
        "video multiple choice",
        "video mc",
        "multiple choice",
        "mc",
        "image sequence mc answer only",
    ),
    needs_media=True,
    measure=measure,
)
