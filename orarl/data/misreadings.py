"""Finds the samples that release 0.3.0 prepared wrongly, as far as a sample still shows it.

An annotation that today's tasks refuse, such as `\\boxed{N/A}`, needs nothing here: it has no oracle.
"""

from typing import Any

from orarl.errors import excerpt
from orarl.tasks import math
from orarl.tasks.choices import LETTERS, find_options, mentions
from orarl.tasks.maths.marks import box
from orarl.tasks.numbers import DECIMAL_COMMA
from orarl.tasks.task import Extra


def find_misreading(family: str, annotation: Any, extra: Extra) -> str | None:
    """Return a clause that says what is wrong with a prepared sample of a built-in task, or None."""
    question = extra.get("question") or ""
    if "<ref-object>" in question or "<bbox>" in question:
        return "its question has a placeholder of ms-swift that was never filled"
    options = find_options(question)
    if family == "math":
        return _find_in_maths(annotation, options, extra)
    if not (isinstance(annotation, str) and options):
        return None
    if LETTERS.index(annotation) >= len(options):
        if mentions(question, annotation):
            return None
        return f"its answer is {annotation}, and its question lists {len(options)} options"
    right = options[LETTERS.index(annotation)]
    if options.count(right) > 1 and right[:1].isdigit():
        return f"two of its options read {excerpt(right)}, so one may have lost its sign or its decimal point"
    return None


def _find_in_maths(solution: math.Solution, options: list[str], extra: Extra) -> str | None:
    answer = solution.answer
    if solution.text.startswith(('["', "['")):
        return "its oracle is a list of solutions, with the list's quotes and escapes"
    if math.is_prose(answer):
        return f"its final answer, {excerpt(answer)}, is a whole solution"
    is_place = len(answer) == 1 and answer.isdecimal() and int(answer) <= len(options)
    is_listed_by_us = f"\nA. {options[0]}\nB. " in extra["question"] if options else False
    if is_place and is_listed_by_us and not any(math.are_equal(option, answer) for option in options):
        return f"its answer {answer} is none of its options, so it may be an option's place"
    is_from_a_table = str(extra.get("origin")).rpartition(", line ")[0].lower().endswith((".csv", ".tsv"))
    if is_from_a_table and solution.text == box(answer) and DECIMAL_COMMA.fullmatch(answer):
        return f"its answer {answer} is read as a list of two numbers, and may have a decimal comma"
    return None
