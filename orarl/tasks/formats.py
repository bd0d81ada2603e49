"""Reads and writes the text that task families share: tagged answers, and annotations."""

import ast
import contextlib
import json
from collections.abc import Callable
from typing import Any, TypeVar

from orarl.tasks.numbers import write_number

OPEN, CLOSE = "<answer>", "</answer>"
THINK, END_THINK = "<think>", "</think>"
FENCE = "```"

T = TypeVar("T")


def after_reasoning(response: str) -> str:
    return response.rpartition(END_THINK)[2].strip()


def read_answer(response: str) -> str | None:
    """Return the text in the answer tags, or None unless the response is just one such pair after any reasoning."""
    answer = between(after_reasoning(response), OPEN, CLOSE)
    return None if answer is None or OPEN in answer or CLOSE in answer else answer


def read_json_answer(response: str, read: Callable[[Any], T]) -> T | None:
    """Apply `read` to the JSON in the answer tags. Return None if the format is wrong or `read` refuses it."""
    try:
        return read(read_strict_json(read_answer(response) or ""))
    except ValueError:
        return None


def write_answer(text: str) -> str:
    return f"{OPEN}{text}{CLOSE}"


def _refuse(constant: str) -> None:
    raise ValueError(constant)


# Integers are read as floats, because reading a long run of digits as an integer takes quadratic time.
_STRICT = json.JSONDecoder(parse_constant=_refuse, parse_int=float)


def read_strict_json(text: str) -> Any:
    """Return the JSON value of `text`, or None if it is not strict JSON."""
    try:
        return _STRICT.decode(text)
    except (ValueError, RecursionError):
        return None


def write_json(value: Any) -> str:
    """Write dicts, sequences and numbers as short JSON: `{1: (2.0, 1e-05)}` becomes `{"1": [2, 0.00001]}`."""
    if isinstance(value, (float, int)):
        return write_number(value)
    if isinstance(value, dict):
        return "{" + ", ".join([f'"{key}": {write_json(item)}' for key, item in value.items()]) + "}"
    return f"[{', '.join([write_json(item) for item in value])}]"


def unwrap(annotation: str) -> str:
    """Return an annotation's text without the answer tags or the code fence around it."""
    text = read_answer(annotation) or annotation.strip()
    fenced = between(text, FENCE, FENCE)
    if fenced is not None:
        text = fenced.removeprefix("json").removeprefix("python").strip()
        text = read_answer(text) or text
    return text


def read_annotation(ground_truth: Any) -> Any:
    """Return a ground truth as dicts, lists and scalars. Text that is neither JSON nor a Python literal stays text.

    For example, `"[3, 7.5]"`, `"<answer>(3, 7.5)</answer>"` and `np.array([3, 7.5])` all give `[3, 7.5]`.
    """
    if not isinstance(ground_truth, str):
        return plain(ground_truth)
    text = unwrap(ground_truth)
    if (value := read_strict_json(text)) is not None:
        return plain(value) if "null" in text else value
    if text.startswith(("[", "(", "{")):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return plain(ast.literal_eval(text))  # This reads literals and runs nothing.
    return text


def read_text_annotation(ground_truth: Any) -> str:
    """Return a ground truth that is a word or a number as text with all its digits, and any other as empty text."""
    value = plain(ground_truth)
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, bool | list | dict) or value is None or value != value:  # Only NaN differs from itself.
        return ""
    if isinstance(value, str):
        text = unwrap(value)
        is_quoted = len(text) > 2 and text[0] == text[-1] and text[0] in "\"'"
        return text[1:-1].strip() if is_quoted else text
    return write_number(value) if isinstance(value, float) else str(value)


def plain(value: Any) -> Any:
    """Turn arrays and tuples into lists, and drop the nulls that Parquet gives to a struct's unused fields."""
    if type(value) in (int, float, str):
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


def between(text: str, start: str, end: str) -> str | None:
    if len(text) >= len(start) + len(end) and text.startswith(start) and text.endswith(end):
        return text[len(start) : -len(end)].strip()
    return None
