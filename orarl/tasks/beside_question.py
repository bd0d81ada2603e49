"""Reads an annotation beside its question, which a reward function does not see, and notes what is odd about it."""

import re
from collections.abc import Sequence
from typing import Any

from orarl.errors import NeedsSetting, OraRLError, excerpt
from orarl.tasks import math
from orarl.tasks.annotations import read_text_annotation
from orarl.tasks.choices import LETTERS, choose_option, find_options, letters_among, mentions, split_label
from orarl.tasks.maths import equality
from orarl.tasks.maths.marks import find_answer
from orarl.tasks.numbers import DECIMAL_COMMA

CHOICE_TASKS = ("video_qa", "spatial_intelligence", "multiple_choice")

_SECOND_OPTION = re.compile(r"\b[Bb]\s?[-\u2013).:]")  # A question that lists its options has this.
_ROUNDED_BY_A_SPREADSHEET = re.compile(r"-?[0-9]\.[0-9]{4,5}E\+1[1-9]")


def choose_answer(family: str, given: Any, question: str, options: Sequence[str], numbers: str | None) -> Any:
    """Return the annotation, or the letter of the option that it names. Raise if it contradicts its question."""
    if family == "math":
        return _choose_in_maths(given, question, options, numbers)
    if family not in CHOICE_TASKS:
        return given
    if options:
        return choose_option(given, options, numbers)
    may_be_quantity = family == "spatial_intelligence" and split_label(read_text_annotation(given))[0] is None
    options = [] if may_be_quantity else _find_listed_options(given, question)
    return choose_option(given, options, numbers) if options else given


def remark_on(family: str, annotation: Any, prompt: str, options: Sequence[str]) -> list[tuple[str, str]]:
    """Return the kind and the reason of a note, for an annotation that trains but may not be meant as it was read."""
    if family in CHOICE_TASKS and isinstance(annotation, str):
        if not (options or _SECOND_OPTION.search(prompt)):
            return [("no_options", "its question lists no options; --field options=NAME names their column")]
    elif family == "temporal_grounding":
        return [("empty_span", f"it starts and ends at {start:g} s") for start, end in annotation if start == end][:1]
    elif family == "spatial_grounding":
        return [("empty_box", "its box has no area") for x1, y1, x2, y2 in annotation if x1 == x2 or y1 == y2][:1]
    elif family == "math" and annotation.left_out:
        return [("wrong_working", f"{annotation.left_out}, so it has no worked solution")]
    elif family == "math" and DECIMAL_COMMA.fullmatch(annotation.answer):
        reason = f"{annotation.answer} was read as a list of two numbers; --decimal-mark comma reads it as one"
        return [("list_or_decimal", reason)]
    elif family == "math" and _ROUNDED_BY_A_SPREADSHEET.fullmatch(annotation.answer):
        return [("rounded", f"a spreadsheet may have dropped digits of {annotation.answer}")]
    elif family == "math" and (lost := math.LOST_BACKSLASH.search(annotation.text)):
        return [("lost_backslash", f"its solution has {excerpt(lost[0])}, where a backslash may not have been doubled")]
    return []


def _choose_in_maths(given: Any, question: str, options: Sequence[str], numbers: str | None) -> Any:
    text = read_text_annotation(given)
    if find_answer(text) is not None:
        if (other := math.find_unused_box(text)) is not None:
            raise OraRLError(f"its solution also boxes {excerpt(other)}, so the final answer needs a field of its own")
        return given
    counts_places = numbers in ("from-0", "from-1")
    names_an_option = counts_places or (split_label(text)[0] is not None and not text[0].islower())
    options = options or (_find_listed_options(given, question) if names_an_option else [])
    if not options:
        return given
    try:
        letter = choose_option(given, options, numbers)
    except NeedsSetting:
        raise
    except OraRLError:
        if counts_places or not any(equality.is_right(option, text) for option in options):
            raise
        return given  # It spells an option's value in another way.
    is_a_place = counts_places and text.removesuffix(".0").isdecimal()
    return letter if is_a_place or split_label(text, letters_among(len(options)))[0] else given


def _find_listed_options(given: Any, question: str) -> list[str]:
    """Return the options in the question's text, or none if the annotation's own may be spelt in another way there."""
    options, letter = find_options(question), split_label(read_text_annotation(given))[0]
    is_missed = options and letter and LETTERS.index(letter) >= len(options) and mentions(question, letter)
    return [] if is_missed else options
