"""Reads the options of a multiple-choice record."""

import re
from collections.abc import Sequence
from typing import Any

from orarl.data.records import Values, as_list
from orarl.errors import OraRLError, excerpt
from orarl.tasks.beside_question import CHOICE_TASKS
from orarl.tasks.choices import LETTERS, find_options, split_label
from orarl.tasks.numbers import write_number
from orarl.tasks.registry import find_family

_LETTER_COLUMNS = list(LETTERS.lower())
_NAMED_COLUMNS = [f"option_{letter}" for letter in _LETTER_COLUMNS]
OPTION_FIELDS = ("options", "choices", *_LETTER_COLUMNS, *_NAMED_COLUMNS)
_LISTS_NONE = re.compile(r"\[\s*\]|nan|none|null", re.IGNORECASE)


def read_options(values: Values, task: str | None) -> list[str]:
    """Return the options without their letters: ["A. up", "B) down"] gives ["up", "down"]."""
    listed = values.get("options", values.get("choices"))
    given = [] if listed is None or (isinstance(listed, str) and _LISTS_NONE.fullmatch(listed)) else as_list(listed)
    if not given and "option_a" in values:
        given = _read_columns(values, _NAMED_COLUMNS)
    if not given and "a" in values and "b" in values and find_family(task, values) in (None, *CHOICE_TASKS):
        given = _read_columns(values, _LETTER_COLUMNS)  # In other tasks, such as a sum, `a` and `b` are no options.
    if not given:
        return []
    options = _split(given[0]) if len(given) == 1 else list(given)
    while options and _is_empty(options[-1]):  # Tables fill the rows that have fewer options.
        options.pop()
    if not 2 <= len(options) <= len(LETTERS):
        raise OraRLError(f"`options` must list 2 to {len(LETTERS)} options, not {excerpt(listed or given)}")
    options = list(map(_as_text, options))
    letters, texts = zip(*(split_label(option, LETTERS) for option in options), strict=True)
    has_letters = "".join(map(str, letters)) == LETTERS[: len(options)] and min(map(len, options)) > 1
    return list(texts) if has_letters else options


def list_options(question: str, options: Sequence[str]) -> str:
    """Return the question with its options below it, unless it lists them already."""
    lines = [f"{letter}. {option}" for letter, option in zip(LETTERS, options, strict=False)]
    return question if all(line in question for line in lines) else "\n".join([question, *lines])


def _read_columns(values: Values, columns: Sequence[str]) -> list[Any]:
    last = max(place for place, name in enumerate(columns) if name in values and (place < 9 or columns[8] in values))
    return [values.get(column, "") for column in columns[: last + 1]]


def _split(options: Any) -> list[str]:
    """Split options that are given as an object by letter, or as text with one on each line or all on one."""
    if isinstance(options, dict):
        if isinstance(options.get("text"), list):  # as in ARC's {"text": ["up", "down"], "label": ["A", "B"]}
            options = dict(zip(map(str, options.get("label", LETTERS)), options["text"], strict=False))
        last = max((letter for letter, text in options.items() if not _is_empty(text)), default="")
        return [f"{letter}. {_as_text(text)}" for letter, text in sorted(options.items()) if letter <= last]
    lines = [line.strip() for line in str(options).splitlines() if line.strip()]
    is_one_line = len(lines) == 1 and split_label(lines[0])[0] == "A"
    return [option.rstrip(",;") for option in find_options(lines[0])] if is_one_line else lines


def _is_empty(option: Any) -> bool:
    return option is None or option != option


def _as_text(option: Any) -> str:
    if isinstance(option, dict) and "text" in option:
        option = f"{option['label']}. {option['text']}" if "label" in option else option["text"]
    if _is_empty(option) or isinstance(option, dict):
        raise OraRLError(f"its option {excerpt(option)} is not text")
    return write_number(option) if isinstance(option, float) else str(option).strip()
