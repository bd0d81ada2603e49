"""Reads and writes the form that the tasks' responses share: reasoning, answer tags and strict JSON."""

import json
import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

from orarl.tasks.numbers import write_number

OPEN, CLOSE = "<answer>", "</answer>"
THINK, END_THINK = "<think>", "</think>"
FENCE = "```"
THINK_VARIABLE = "ORARL_STARTS_IN_THINK_BLOCK"  # It reaches `compute_score` through any function that wraps it.

_ANALYSIS = re.compile(r"analysis(?:[A-Z0-9]|(?s:.*)assistantfinal)")  # The name runs into the first word.

T = TypeVar("T")


def after_reasoning(response: str) -> str:
    """Return what follows the last think block. A block that never closes has no text after it."""
    return response.rpartition(END_THINK)[2].partition(THINK)[0].strip()


def assume_open_think_block(is_open: bool) -> None:
    """Tell the built-in tasks in this process and its children whether the prompts end in an open think block."""
    if (value := str(int(is_open))) != os.environ.get(THINK_VARIABLE, "0"):
        os.environ[THINK_VARIABLE] = value


def drop_open_reasoning(response: str, starts_in_think_block: bool | None) -> str:
    """Return the response, or nothing if the prompt opened a think block that the response never closes."""
    if starts_in_think_block is None:
        starts_in_think_block = os.environ.get(THINK_VARIABLE) == "1"
    return "" if starts_in_think_block and END_THINK not in response else response


def read_channels(response: str) -> str:
    """Turn gpt-oss's channels into a think block. A reward function gets their names without the special tokens."""
    if response.startswith(f"final{OPEN}"):
        return response.removeprefix("final")
    if not _ANALYSIS.match(response):
        return response
    return THINK + response.removeprefix("analysis").replace("assistantfinal", END_THINK)


def read_answer(response: str) -> str | None:
    """Return the text in the answer tags, or None unless the response is just one such pair after any reasoning."""
    answer = between(response.rpartition(END_THINK)[2].strip(), OPEN, CLOSE)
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


def between(text: str, start: str, end: str) -> str | None:
    if len(text) >= len(start) + len(end) and text.startswith(start) and text.endswith(end):
        return text[len(start) : -len(end)].strip()
    return None
