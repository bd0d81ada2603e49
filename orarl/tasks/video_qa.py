"""Multiple-choice questions, about media or in text alone. The score is 1 for the right letter."""

from dataclasses import replace
from typing import Any

from orarl.errors import OraRLError, excerpt
from orarl.tasks.annotations import read_text_annotation
from orarl.tasks.choices import LETTERS, find_options, letters_among, names_several, split_label
from orarl.tasks.formats import read_answer, write_answer
from orarl.tasks.task import VIOLATIONS, Extra, Task


def parse(ground_truth: Any, extra_info: Extra) -> str:
    text, question = read_text_annotation(ground_truth), extra_info.get("question")
    may_be_late = isinstance(question, str) and split_label(text)[0] is None
    return _read_letter(text, letters_among(len(find_options(str(question))) if may_be_late else 0), ground_truth)


def _read_letter(text: str, letters: str, given: Any) -> str:
    letter, _ = split_label(text, letters)
    if letter is None:
        wanted = f"a letter from A to {letters[-1]} nor an option such as 'B. a chair'"
        raise OraRLError(f"{excerpt(given)} is neither {wanted}")
    if names_several(text, letters):
        raise OraRLError(f"{excerpt(given)} names several options, and the task has one right letter")
    return letter


def score(response: str, letter: str) -> float:
    return float(read_answer(response) in (letter, letter.lower()))


def measure(response: str, letter: str) -> dict[str, float]:
    return {"accuracy": score(response, letter), VIOLATIONS: read_answer(response) not in [*LETTERS, *LETTERS.lower()]}


def instruction(letter: str) -> str:
    return f"Give the letter of the right option alone, as in {write_answer('C')}"


TASK = Task(
    parse,
    score,
    oracle=write_answer,
    instruction=instruction,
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
MULTIPLE_CHOICE = replace(
    TASK,
    parse=lambda truth, extra_info: _read_letter(read_text_annotation(truth), LETTERS, truth),
    aliases=(),
    needs_media=False,
)
