"""Reads the letters and the texts of a multiple-choice question's options."""

import re
import string
from collections.abc import Sequence
from typing import Any

from orarl.errors import NeedsSetting, OraRLError, excerpt
from orarl.tasks.annotations import read_text_annotation

LETTERS = string.ascii_uppercase
_USUAL_LETTERS = LETTERS[:8]  # A later letter, such as the `N` for no, names an option only if there are that many.

# An option is a letter alone or with a mark after it, so neither "A chair" nor "e.g." names one. It has one mark,
# so the sign of `A)-7` and the point of `A).25` belong to its text.
_LABEL = re.compile(r"\(?([A-Za-z])(?:\Z|\.\)|[):](?:[.:](?=\s|\Z))?|\.(?![a-z]\.)|\s[-\u2013]\s)\s*")
_LABEL_IN_TEXT = re.compile(
    r"(?:^ {0,9}\(?([A-Za-z])(?:\)\.?(?=\s)|[):]|\.(?![A-Za-z]\.))"  # at the start of a line
    r"|(?<![^\s?:,;])\(?([A-Z])(?:\)\.?(?=\s)|\)|\.(?=\s)|\s[-\u2013]\s))\s*",
    re.MULTILINE,
)
_ANOTHER_LABEL = (
    r"(?:\A|[,;&+\n\u3001\uff0c和或]|(?<![0-9])/|\b(?i:and|or|maybe)\b)\s{0,9}\(?[A-H](?:[):,]|\.(?! [A-Z]\.)|\Z)"
    r"|\s[A-H](?:[):]\s\S|\.\s[a-z0-9])|(?<!\w)\((?i:[A-H])\)|[和或]\((?i:[A-H])\)"
)
_ABOUT_OTHER_OPTIONS = re.compile(
    r"(?:both |either |neither |only )?\(?[A-Z]\)?(?:(?:,|,? and|,? n?or| &) \(?[A-Z]\)?)+(?: [a-z]+){0,3}\.?", re.I
)
_SAY_NUMBERS = "Say what a number means: --option-numbers from-0, from-1 or text"
_FURTHER_WORDS = re.compile(r"[.,;:?!]? \(?[^\W\d]")


def split_label(text: str, letters: str = _USUAL_LETTERS) -> tuple[str | None, str]:
    """Return an option's letter, if it has one, and its text: `b) a chair` gives `B` and `a chair`."""
    match = _LABEL.match(text)
    return (match[1].upper(), text[match.end() :]) if match and match[1].upper() in letters else (None, text)


def names_several(text: str, letters: str = _USUAL_LETTERS) -> bool:
    """Return whether a second letter follows the first, as in `(A) and (C)`. `D. Both A and C` is one option."""
    letter, rest = split_label(text, letters)
    span = f"A-{letters[-1]}"
    another = _ANOTHER_LABEL.replace("A-H", span.lower() if text.lstrip("(")[:1].islower() else span)
    return bool(letter and rest and re.search(another, rest) and not _ABOUT_OTHER_OPTIONS.fullmatch(rest))


def letters_among(options: int) -> str:
    """Return the letters that count as naming an option, where a question has this many."""
    return LETTERS[: max(options, len(_USUAL_LETTERS))]


def find_options(question: str) -> list[str]:
    """Return the texts of the options that a question lists, each as far as the end of its line."""
    if "B" not in question and "\n" not in question:
        return []
    longest: list[re.Match[str]] = []
    labels: list[re.Match[str]] = []
    for label in _LABEL_IN_TEXT.finditer(question):
        is_first_in_line = question[label.start() - 1 : label.start()] in "\n"
        letter = (label[1] or label[2]).upper()
        if letter == "A" and (is_first_in_line or len(labels) < 2):
            labels = [label]
        elif labels and LETTERS.index(letter) == len(labels):
            labels.append(label)
            longest = labels if len(labels) >= len(longest) else longest
    ends = [label.start() for label in longest[1:]] + [len(question)]
    return [question[label.end() : end].partition("\n")[0].strip() for label, end in zip(longest, ends, strict=False)]


def simplify(option: str) -> str:
    """Return an option's text as it is compared: in lower case, and without spare spaces or a closing mark."""
    return " ".join(option.casefold().replace("\u2019", "'").split()).rstrip(".,;")


def mentions(question: str, letter: str) -> bool:
    """Return whether the question may list an option with this letter, in a form that `find_options` misses."""
    return re.search(rf"(?<![A-Za-z'])(?:{letter}[.:]|(?i:{letter})\))", question) is not None


def read_place(annotation: str, options: int, numbers: str | None) -> int | None:
    """Return the index of the option that a number names, if `numbers` says that it counts places."""
    if numbers not in ("from-0", "from-1") or not re.fullmatch(r"\d{1,9}(?:\.0)?", annotation):
        return None
    if not 0 <= (place := int(float(annotation)) - (numbers == "from-1")) < options:
        raise OraRLError(f"it has no option {annotation}, counting {numbers.replace('-', ' ')}")
    return place


def choose_option(annotation: Any, options: Sequence[str], numbers: str | None) -> str:
    """Return the letter of the option that an annotation names by its letter, its text or its place.

    Among the options 2, 3 and 5, the annotation 2 is A if `numbers` is "text", B if "from-1" and C if "from-0".
    Words may follow a letter's text in either place, as in `B. a dog, because it barks` or `B. a dog. Pick one.`
    """
    text, letters = read_text_annotation(annotation), LETTERS[: len(options)]
    whole = text.removesuffix(".0")  # pandas writes 2.0 in a column that has empty cells.
    is_number = whole.isdecimal() and len(whole) < 10
    if (place := read_place(text, len(options), numbers)) is not None:
        return letters[place]
    readable = letters_among(len(options))
    letter, label_text = split_label(text, readable)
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
    if stated and stated != listed and (not runs_on or (stated == longer and names_several(text, readable))):
        if names_several(text, readable):
            raise OraRLError(f"{excerpt(annotation)} names several options, and the task has one right letter")
        raise OraRLError(f"{excerpt(annotation)} differs from its option {letter}, which is {excerpt(listed)}")
    return letter
