"""The text forms that task families share: tagged answers, annotations and numbers."""

import ast
import contextlib
import json
import math
from decimal import Decimal
from numbers import Real
from typing import Any

from orarl.errors import OraRLError, excerpt

OPEN, CLOSE, FENCE = "<answer>", "</answer>", "```"
THINK, END_THINK = "<think>", "</think>"


def read_answer(response: str) -> str | None:
    """The text in the one pair of answer tags that follows optional reasoning; None for any other form."""
    final = response.rpartition(END_THINK)[2].strip()
    answer = _between(final, OPEN, CLOSE)
    return None if answer is None or OPEN in answer or CLOSE in answer else answer


def write_answer(text: str) -> str:
    return f"{OPEN}{text}{CLOSE}"


def read_strict_json(text: str) -> Any:
    """The JSON value of `text`, or None where it is not strict JSON."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        return json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return None


def read_annotation(ground_truth: Any) -> Any:
    """A ground truth as a JSON-like value. Text may be JSON, a Python literal or plain, in answer tags or a fence."""
    if not isinstance(ground_truth, str):
        return plain(ground_truth)
    text = read_answer(ground_truth) or ground_truth.strip()
    if (fenced := _between(text, FENCE, FENCE)) is not None:
        text = fenced.removeprefix("json").removeprefix("python").strip()
        text = read_answer(text) or text
    if (value := read_strict_json(text)) is not None:
        return value
    if text.startswith(("[", "(", "{")):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return plain(ast.literal_eval(text))
    return text


def plain(value: Any) -> Any:
    """`value` with arrays and tuples as lists, and without the nulls that parquet gives a struct's unused fields."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


def read_number(value: Any) -> float:
    """A finite number, or a string that spells one."""
    if isinstance(value, Real | Decimal | str) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            if math.isfinite(number := float(value)):
                return number
    raise OraRLError(f"{excerpt(value)} is not a finite number")


def write_number(number: float) -> str:
    """The shortest plain decimal that reads back as `number`: no exponent, no lost digit, and 10 for 10.0."""
    return format(Decimal(repr(abs(number) if number == 0 else number)), "f").removesuffix(".0")


def _between(text: str, start: str, end: str) -> str | None:
    if len(text) >= len(start) + len(end) and text.startswith(start) and text.endswith(end):
        return text[len(start) : -len(end)].strip()
    return None
