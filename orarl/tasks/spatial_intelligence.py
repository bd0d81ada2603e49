"""Spatial intelligence, as in VSI-Bench: a choice is scored as in video QA, and a quantity by its relative error."""

import decimal
import re
from decimal import Decimal
from typing import Any

from orarl.errors import OraRLError, excerpt
from orarl.tasks import video_qa
from orarl.tasks.formats import read_answer, read_text_annotation, write_answer
from orarl.tasks.names import normalise
from orarl.tasks.numbers import GROUPED, UNSIGNED, with_decimal_point
from orarl.tasks.task import VIOLATIONS, Extra, Task

Truth = str | Decimal  # a letter or a quantity

DIRECTION = "object rel direction"  # and any name that begins with it
_LETTER_SUBTYPES = ("object rel distance", DIRECTION, "route planning", "obj appearance order")
_NUMERIC_SUBTYPES = ("object counting", "object abs distance", "object size estimation", "room size estimation")
_TOLERANCES = [Decimal(percent) / 100 for percent in range(5, 55, 5)]
_EXACT = decimal.Context(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)

_ANSWER = re.compile(rf"[-+]?{UNSIGNED}")
_NUMBER = re.compile(rf"-?(?:{GROUPED}|{UNSIGNED}(?:[eE][-+]?[0-9]{{1,3}}(?![0-9]))?)")


def parse(ground_truth: Any, extra_info: Extra) -> Truth:
    text = with_decimal_point(read_text_annotation(ground_truth))
    is_numeric = _is_numeric_subtype(extra_info)
    if not (_NUMBER.match(text) if is_numeric is None else is_numeric):
        return video_qa.parse(ground_truth, extra_info)
    if not (number := _NUMBER.search(text)):
        raise OraRLError(f"{excerpt(ground_truth)} holds no number, which its subtype needs")
    if re.match(r",[0-9]", text[number.end() :]):
        raise OraRLError(f"the comma in {excerpt(ground_truth)} separates no thousands; write a decimal point")
    return Decimal(number[0].replace(",", ""))


def score(response: str, truth: Truth) -> float:
    """For a quantity, the share of the tolerances that the answer is within. Floats would fail some at their edge."""
    if isinstance(truth, str):
        return video_qa.score(response, truth)
    if not _ANSWER.fullmatch(answer := read_answer(response) or ""):
        return 0.0
    with decimal.localcontext(_EXACT):
        error = abs(Decimal(answer) - truth)
        return sum(error <= tolerance * abs(truth) for tolerance in _TOLERANCES) / len(_TOLERANCES)


def measure(response: str, truth: Truth) -> dict[str, float]:
    """A choice counts in the accuracy, and a quantity in the mean relative accuracy."""
    if isinstance(truth, str):
        return video_qa.measure(response, truth)
    return {"MRA": score(response, truth), VIOLATIONS: not _ANSWER.fullmatch(read_answer(response) or "")}


def store(truth: Truth) -> str:
    return truth if isinstance(truth, str) else format((truth or abs(truth)).normalize(_EXACT), "f")


def oracle(truth: Truth) -> str:
    return write_answer(store(truth))


def instruction(truth: Truth) -> str:
    if isinstance(truth, str):
        return video_qa.instruction(truth)
    return f"Give one number without a unit, as in {oracle(Decimal('2.5'))}"


def _is_numeric_subtype(extra_info: Extra) -> bool | None:
    for field in ("problem_type", "question_type", "data_source"):
        name = normalise(str(extra_info.get(field)))
        if name in _NUMERIC_SUBTYPES or name in _LETTER_SUBTYPES or name.startswith(DIRECTION):
            return name in _NUMERIC_SUBTYPES
    return None


TASK = Task(
    parse,
    score,
    oracle,
    instruction,
    store,
    aliases=(
        "vsi",
        "vsi bench",
        "spatial reasoning",
        "video spatial intelligence",
        *_LETTER_SUBTYPES,
        *_NUMERIC_SUBTYPES,
    ),
    needs_media=True,
    measure=measure,
)
