"""Video QA: a multiple-choice question. The score is 1 for the right letter."""

import re
from typing import Any

from orarl.errors import OraRLError, excerpt
from orarl.tasks.formats import read_answer, read_text_annotation, write_answer
from orarl.tasks.task import VIOLATIONS, Extra, Task

LETTERS = "ABCDEFGH"
# An option is a letter alone or with a mark after it, so neither "A chair" nor "e.g." names one.
_OPTION = re.compile(rf"\(?([{LETTERS}{LETTERS.lower()}])(?:\Z|[):]|\.(?![a-z]\.)|\s[-\u2013]\s)")


def find_letter(text: str) -> str | None:
    """Return the letter of an option line such as `B. a chair`."""
    match = _OPTION.match(text)
    return match[1].upper() if match else None


def parse(ground_truth: Any, extra_info: Extra) -> str:
    if (letter := find_letter(read_text_annotation(ground_truth))) is None:
        raise OraRLError(f"{excerpt(ground_truth)} is neither a letter from A to H nor an option such as 'B. a chair'")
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
