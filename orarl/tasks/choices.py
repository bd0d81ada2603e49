"""Reads the letters and the texts of a multiple-choice question's options."""

import re

LETTERS = "ABCDEFGH"

# An option is a letter alone or with a mark after it, so neither "A chair" nor "e.g." names one. It has one mark,
# so the sign of `A)-7` and the point of `A).25` belong to its text.
_LABEL = re.compile(r"\(?([A-Ha-h])(?:\Z|\.\)|[):](?:[.:](?=\s|\Z))?|\.(?![a-z]\.)|\s[-\u2013]\s)\s*")
_LABEL_IN_TEXT = re.compile(
    r"(?:^ {0,9}\(?([A-Ha-h])(?:\)\.?(?=\s)|[):]|\.(?![A-Za-z]\.))"  # at the start of a line
    r"|(?<![^\s?:,;])\(?([A-H])(?:\)\.?(?=\s)|\)|\.(?=\s)|\s[-\u2013]\s))\s*",
    re.MULTILINE,
)
_ANOTHER_LABEL = (
    r"(?:\A|[,;&+\n\u3001\uff0c和或]|(?<![0-9])/|\b(?i:and|or|maybe)\b)\s{0,9}\(?[A-H](?:[):,]|\.(?! [A-Z]\.)|\Z)"
    r"|\s[A-H](?:[):]\s\S|\.\s[a-z0-9])|(?<!\w)\((?i:[A-H])\)|[和或]\((?i:[A-H])\)"
)
_ANOTHER_UPPER, _ANOTHER_LOWER = re.compile(_ANOTHER_LABEL), re.compile(_ANOTHER_LABEL.replace("A-H", "a-h"))
_ABOUT_OTHER_OPTIONS = re.compile(
    r"(?:both |either |neither |only )?\(?[A-H]\)?(?:(?:,|,? and|,? n?or| &) \(?[A-H]\)?)+(?: [a-z]+){0,3}\.?", re.I
)


def split_label(text: str) -> tuple[str | None, str]:
    """Return an option's letter, if it has one, and its text: `b) a chair` gives `B` and `a chair`."""
    match = _LABEL.match(text)
    return (match[1].upper(), text[match.end() :]) if match else (None, text)


def names_several(text: str) -> bool:
    """Return whether a second letter follows the first, as in `(A) and (C)`. `D. Both A and C` is one option."""
    letter, rest = split_label(text)
    another = _ANOTHER_LOWER if text.lstrip("(")[:1].islower() else _ANOTHER_UPPER
    return letter is not None and another.search(rest) is not None and not _ABOUT_OTHER_OPTIONS.fullmatch(rest)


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
