"""Reads the options of a multiple-choice record, and which of them its annotation names."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from orarl.data.records import Values, as_list
from orarl.errors import NeedsSetting, OraRLError, excerpt
from orarl.tasks.annotations import read_text_annotation
from orarl.tasks.choices import LETTERS, find_options, names_several, simplify, split_label
from orarl.tasks.numbers import write_number
from orarl.tasks.registry import find_family

CHOICE_TASKS = ("video_qa", "spatial_intelligence")
SECOND_OPTION = re.compile(r"\b[Bb]\s?[-\u2013).:]")  # A question that lists its options has this.

_LETTER_COLUMNS = list("abcdefghi")  # The last shows that a record has too many.
_NAMED_COLUMNS = [f"option_{letter}" for letter in _LETTER_COLUMNS]
_SAY_NUMBERS = "Say what a number means: --option-numbers from-0, from-1 or text"
_FURTHER_WORDS = re.compile(r"[.,;:?!]? \(?[^\W\d]")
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
    letters, texts = zip(*map(split_label, options), strict=True)
    has_letters = "".join(map(str, letters)) == LETTERS[: len(options)] and min(map(len, options)) > 1
    return list(texts) if has_letters else options


def find_option_fields(names: Collection[str], has_options: bool) -> Sequence[str]:
    """Return the fields from which `read_options` takes the options, given whether it found any."""
    if has_options and "options" not in names and "choices" not in names:
        return _NAMED_COLUMNS if "option_a" in names else _LETTER_COLUMNS
    return ["options" if "options" in names else "choices"]


def list_options(question: str, options: Sequence[str]) -> str:
    """Return the question with its options below it, unless it lists them already."""
    lines = [f"{letter}. {option}" for letter, option in zip(LETTERS, options, strict=False)]
    return question if all(line in question for line in lines) else "\n".join([question, *lines])


def choose_option(annotation: Any, options: Sequence[str], numbers: str | None) -> str:
    """Return the letter of the option that an annotation names by its letter, its text or its place.

    Among the options 2, 3 and 5, the annotation 2 is A if `numbers` is "text", B if "from-1" and C if "from-0".
    Words may follow a letter's text in either place, as in `B. a dog, because it barks` or `B. a dog. Pick one.`
    """
    text, letters = read_text_annotation(annotation), LETTERS[: len(options)]
    whole = text.removesuffix(".0")  # pandas writes 2.0 in a column that has empty cells.
    is_number = whole.isdecimal() and len(whole) < 10
    if is_number and numbers in ("from-0", "from-1"):
        place = int(whole) - 1 if numbers == "from-1" else int(whole)
        if not 0 <= place < len(options):
            raise OraRLError(f"it has no option {text}, counting {numbers.replace('-', ' ')}")
        return letters[place]
    letter, label_text = split_label(text)
    if len(text) == 1 and letter is not None and letter in letters:
        return letter
    texts = list(map(simplify, options))
    if texts.count(simplify(text)) == 1 and not (len(text) == 1 and letter):
        if is_number and numbers is None and int(whole) <= len(options):
            raise NeedsSetting(f"its answer {text} could be an option's text or its place. {_SAY_NUMBERS}.")
        return letters[texts.index(simplify(text))]
    if letter is None or letter not in letters:
        hint = f". {_SAY_NUMBERS}" if is_number and numbers is None else ""
        raise OraRLError(f"{excerpt(annotation)} is none of its {len(options)} options{hint}")
    stated, listed = simplify(label_text), texts[letters.index(letter)]
    shorter, longer = sorted((stated, listed), key=len)
    runs_on = longer.startswith(shorter) and _FURTHER_WORDS.match(longer, len(shorter)) and stated not in texts
    if stated and stated != listed and (not runs_on or (stated == longer and names_several(text))):
        if names_several(text):
            raise OraRLError(f"{excerpt(annotation)} names several options, and the task has one right letter")
        raise OraRLError(f"{excerpt(annotation)} differs from its option {letter}, which is {excerpt(listed)}")
    return letter


def _read_columns(values: Values, columns: Sequence[str]) -> list[Any]:
    last = max(place for place, column in enumerate(columns) if column in values)
    return [values.get(column, "") for column in columns[: last + 1]]


def _split(options: Any) -> list[str]:
    """Split options that are given as an object by letter, or as text with one on each line or all on one."""
    if isinstance(options, dict):
        if isinstance(options.get("text"), list):  # as in ARC's {"text": ["up", "down"], "label": ["A", "B"]}
            options = dict(zip(map(str, options.get("label", LETTERS)), options["text"], strict=False))
        return [f"{letter}. {_as_text(text)}" for letter, text in _without_empty_end(options)]
    lines = [line.strip() for line in str(options).splitlines() if line.strip()]
    is_one_line = len(lines) == 1 and split_label(lines[0])[0] == "A"
    return [option.rstrip(",;") for option in find_options(lines[0])] if is_one_line else lines


def _without_empty_end(options: dict[str, Any]) -> list[tuple[str, Any]]:
    last = max((letter for letter, text in options.items() if not _is_empty(text)), default="")
    return [(letter, text) for letter, text in sorted(options.items()) if letter <= last]


def _is_empty(option: Any) -> bool:
    return option is None or option != option


def _as_text(option: Any) -> str:
    if isinstance(option, dict) and "text" in option:
        option = f"{option['label']}. {option['text']}" if "label" in option else option["text"]
    if _is_empty(option) or isinstance(option, dict):
        raise OraRLError(f"its option {excerpt(option)} is not text")
    return write_number(option) if isinstance(option, float) else str(option).strip()
