"""Reads the options of a multiple-choice record, and which of them its annotation names."""

import re
from collections.abc import Sequence
from typing import Any

from orarl.data.records import Values, as_list
from orarl.data.sources import NeedsSetting
from orarl.errors import OraRLError, excerpt
from orarl.tasks.formats import read_text_annotation
from orarl.tasks.numbers import write_number
from orarl.tasks.registry import find_family
from orarl.tasks.video_qa import LETTERS, find_letter

CHOICE_TASKS = ("video_qa", "spatial_intelligence")
SECOND_OPTION = re.compile(r"\b[Bb]\s?[-\u2013).:]")  # A question that lists its options has this.

_NAMED_COLUMNS = [f"option_{letter}" for letter in LETTERS.lower()]
_SAY_NUMBERS = "Say what a number means: --option-numbers from-0, from-1 or text"


def read_options(values: Values, task: str | None) -> list[str]:
    """Return the options without their letters: ["A. up", "B) down"] gives ["up", "down"]."""
    listed = values.get("options", values.get("choices"))
    given = [] if listed is None else as_list(listed)
    if not given and "option_a" in values:
        given = _read_columns(values, _NAMED_COLUMNS)
    if not given and "a" in values and "b" in values and find_family(task, values) in (None, *CHOICE_TASKS):
        given = _read_columns(values, LETTERS.lower())  # In other tasks, such as a sum, `a` and `b` are no options.
    if not given:
        return []
    options = _split(given[0]) if len(given) == 1 else list(map(_as_text, given))
    if not 2 <= len(options) <= len(LETTERS):
        raise OraRLError(f"`options` must list 2 to {len(LETTERS)} options, not {excerpt(listed or given)}")
    if all(len(option) > 1 and find_letter(option) == letter for option, letter in zip(options, LETTERS, strict=False)):
        return [re.sub(r"^\(?.\s?[-\u2013).:]+\s*", "", option) for option in options]
    return options


def choose_option(annotation: Any, options: Sequence[str], numbers: str | None) -> str:
    """Return the letter of the option that an annotation names by its letter, its text or its place.

    Among the options 2, 3 and 5, the annotation 2 is A if `numbers` is "text", B if "from-1" and C if "from-0".
    """
    text, letters = read_text_annotation(annotation), LETTERS[: len(options)]
    is_number = text.isdecimal() and len(text) < 10
    if is_number and numbers in ("from-0", "from-1"):
        place = int(text) - 1 if numbers == "from-1" else int(text)
        if not 0 <= place < len(options):
            raise OraRLError(f"it has no option {text}, counting {numbers.replace('-', ' ')}")
        return letters[place]
    texts = [option.casefold() for option in options]
    if texts.count(text.casefold()) == 1 and not (len(text) == 1 and find_letter(text)):
        if is_number and numbers is None and int(text) <= len(options):
            raise NeedsSetting(f"its answer {text} could be an option's text or its place. {_SAY_NUMBERS}.")
        return letters[texts.index(text.casefold())]
    letter = find_letter(text)
    if letter is None or letter not in letters:
        hint = f". {_SAY_NUMBERS}" if is_number and numbers is None else ""
        raise OraRLError(f"{excerpt(annotation)} is none of its {len(options)} options{hint}")
    return letter


def _read_columns(values: Values, columns: Sequence[str]) -> list[Any]:
    last = max(place for place, column in enumerate(columns) if column in values)
    return [values.get(column, "") for column in columns[: last + 1]]


def _split(options: Any) -> list[str]:
    """Split options that are given as an object by letter, or as text with one on each line."""
    if isinstance(options, dict):
        return [f"{letter}. {_as_text(text)}" for letter, text in sorted(options.items())]
    return [line.strip() for line in str(options).splitlines()]


def _as_text(option: Any) -> str:
    return write_number(option) if isinstance(option, float) else str(option).strip()
