"""Reads the letters and the texts of a multiple-choice question's options."""

import re

LETTERS = "ABCDEFGH"

# An option is a letter alone or with a mark after it, so neither "A chair" nor "e.g." names one. It has one mark,
# so the sign of `A)-7` and the point of `A).25` belong to its text.
_LABEL = re.compile(r"\(?([A-Ha-h])(?:\Z|\.\)|[):](?:[.:](?=\s|\Z))?|\.(?![a-z]\.)|\s[-\u2013]\s)\s*")
_LABEL_IN_TEXT = re.compile(r"(?<![^\s?:,;])\(?([A-H])(?:\)\.?(?=\s)|\)|[.:](?=\s)|\s[-\u2013]\s)\s*")
_ANOTHER_LABEL = r"(?:\A|[,;/&+\n]|\b(?i:and|or)\b)\s{0,9}\(?[A-H](?:[).:,]|\Z)|\s\(?[A-H][).:]\s\S"
_ANOTHER_UPPER, _ANOTHER_LOWER = re.compile(_ANOTHER_LABEL), re.compile(_ANOTHER_LABEL.replace("A-H", "a-h"))
_ABOUT_OTHER_OPTIONS = re.compile(r"both|either|neither|all|only", re.IGNORECASE)


def split_label(text: str) -> tuple[str | None, str]:
    """Return an option's letter, if it has one, and its text: `b) a chair` gives `B` and `a chair`."""
    match = _LABEL.match(text)
    return (match[1].upper(), text[match.end() :]) if match else (None, text)


def names_several(text: str) -> bool:
    """Return whether a second letter follows the first, as in `(A) and (C)`. `D. Both A and C` is one option."""
    letter, rest = split_label(text)
    another = _ANOTHER_LOWER if text.lstrip("(")[:1].islower() else _ANOTHER_UPPER
    return letter is not None and another.search(rest) is not None and not _ABOUT_OTHER_OPTIONS.match(rest)


def find_options(question: str) -> list[str]:
    """Return the texts of the options that a question lists, each as far as the end of its line."""
    if "B" not in question:
        return []
    longest: list[re.Match[str]] = []
    labels: list[re.Match[str]] = []
    for label in _LABEL_IN_TEXT.finditer(question):
        is_first_in_line = question[label.start() - 1 : label.start()] in "\n"
        if label[1] == "A" and (is_first_in_line or len(labels) < 2):
            labels = [label]
        elif labels and LETTERS.index(label[1]) == len(labels):
            labels.append(label)
            longest = labels if len(labels) >= len(longest) else longest
    ends = [label.start() for label in longest[1:]] + [len(question)]
    return [question[label.end() : end].partition("\n")[0].strip() for label, end in zip(longest, ends, strict=False)]


def simplify(option: str) -> str:
    """Return an option's text as it is compared: in lower case, and without spare spaces or a closing mark."""
    return " ".join(option.casefold().split()).rstrip(".,;")
