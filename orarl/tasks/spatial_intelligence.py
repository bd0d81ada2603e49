"""Spatial intelligence, as in VSI-Bench: a choice is scored as in video QA, and a quantity by its relative error."""

import decimal
import functools
import re
import unicodedata
from decimal import Decimal
from typing import Any

from orarl.errors import OraRLError, excerpt
from orarl.tasks import video_qa
from orarl.tasks.annotations import read_text_annotation
from orarl.tasks.formats import read_answer, write_answer
from orarl.tasks.maths.quantities import read_exact, split_unit
from orarl.tasks.maths.spelling import respell
from orarl.tasks.numbers import UNSIGNED, with_decimal_point
from orarl.tasks.task import VIOLATIONS, Extra, Task

Truth = str | Decimal  # a letter or a quantity

_DIRECTION = "object rel direction"
_LETTER_SUBTYPES = ("object rel distance", _DIRECTION, "route planning", "obj appearance order")
_NUMERIC_SUBTYPES = ("object counting", "object abs distance", "object size estimation", "room size estimation")
_TOLERANCES = [Decimal(percent) / 100 for percent in range(5, 55, 5)]
_EXACT = decimal.Context(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)

_ANSWER = re.compile(rf"[-+]?{UNSIGNED}")
_ROUGHLY = r"(?:(?:about|around|roughly|approx(?:imately|\.)?|ca\.) |[~\u2248] ?)?"
_NUMBER_FIRST = re.compile(rf"{_ROUGHLY}(?=[-+\u2212]?\.?\d|[\u00bc-\u00be])", re.IGNORECASE)
_LONGEST = 1000


def parse(ground_truth: Any, extra_info: Extra) -> Truth:
    text = read_text_annotation(ground_truth)
    if not _is_quantity(text, extra_info):
        return video_qa.parse(ground_truth, extra_info)
    if (quantity := read_quantity(text)) is None:
        raise OraRLError(f"{excerpt(ground_truth)} is not one decimal number with an optional unit, such as 2.5 m")
    return quantity


def read_quantity(text: str) -> Decimal | None:
    """Read the whole text as one number: `about 1 200 cm` and `2 1/2` are such, and `3-4` and `5 ft 6 in` are not."""
    if _ANSWER.fullmatch(text):
        return Decimal(text)
    if len(text) > _LONGEST or not (start := _NUMBER_FIRST.match(text)):
        return None
    spelt = respell(with_decimal_point(text[start.end() :])).replace("sq.", "sq")
    amount, scale, _, _ = split_unit(re.sub(r"(?<=m)([23])\Z", r"^\1", spelt), has_variables=False)
    value = read_exact(amount)
    if value is None or 10 ** value.denominator.bit_length() % value.denominator:  # No decimal spells 1/3.
        return None
    with decimal.localcontext(decimal.Context(4 * _LONGEST)):
        return Decimal(value.numerator * scale) / value.denominator


def score(response: str, truth: Truth) -> float:
    """Score a quantity by the share of the ten tolerances, 5% to 50%, that it is within: 12 for a true 10 scores 0.7.

    The arithmetic is decimal, because floats would fail some answers that lie exactly on a tolerance.
    """
    if isinstance(truth, str):
        return video_qa.score(response, truth)
    answer = read_answer(response) or ""
    if not _ANSWER.fullmatch(answer):
        return 0.0
    with decimal.localcontext(_EXACT):
        error = abs(Decimal(answer) - truth)
        return sum(error <= tolerance * abs(truth) for tolerance in _TOLERANCES) / len(_TOLERANCES)


def measure(response: str, truth: Truth) -> dict[str, float]:
    """Count a choice in the accuracy, and a quantity in the mean relative accuracy."""
    if isinstance(truth, str):
        return video_qa.measure(response, truth)
    return {"MRA": score(response, truth), VIOLATIONS: not _ANSWER.fullmatch(read_answer(response) or "")}


def store(truth: Truth) -> str:
    if isinstance(truth, str):
        return truth
    return "0" if truth.is_zero() else format(truth.normalize(_EXACT), "f")


def oracle(truth: Truth) -> str:
    return write_answer(store(truth))


def instruction(truth: Truth) -> str:
    if isinstance(truth, str):
        return video_qa.instruction(truth)
    return f"Give one number without a unit, as in {oracle(Decimal('2.5'))}"


@functools.lru_cache(4096)
def normalise_name(name: str) -> str:
    """Return a family's or a subtype's name in lower case and with spaces: `Video-QA_MC` becomes `video qa mc`.

    A direction subtype, such as `object_rel_direction_hard`, also loses its level.
    """
    name = " ".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", name).lower()))
    return _DIRECTION if name.startswith(_DIRECTION) else name


def _is_quantity(text: str, extra_info: Extra) -> bool:
    """Decide by the sample's subtype, or without one by whether the annotation starts with a number."""
    for field in ("problem_type", "question_type", "data_source"):
        subtype = normalise_name(str(extra_info.get(field)))
        if subtype in _NUMERIC_SUBTYPES or subtype in _LETTER_SUBTYPES:
            return subtype in _NUMERIC_SUBTYPES
    return _NUMBER_FIRST.match(text) is not None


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
