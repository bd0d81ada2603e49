"""Reads the answer at which some working arrives, so that wrong working never gets the right answer appended.

the working ends in                   for the annotation 42, it
`The answer is 13.` or `A: 13`        arrives at 13
`42 - 5 = 37 are left.`               arrives at 37, because 42 is only an operand
`So 7 crates hold 42 jars.`           is right
`Multiply 6 by 7.`                    arrives nowhere, if the question has both numbers
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from orarl.errors import excerpt
from orarl.tasks.choices import LETTERS, find_options
from orarl.tasks.formats import END_THINK, THINK
from orarl.tasks.maths import equality
from orarl.tasks.maths.marks import find_answer

_TAIL = 1000  # Only so many characters at the end are read.
_SENTENCE_END = re.compile(r"(?<=[.!?])\s|[\n\u3002]")
_STATEMENT = re.compile(r"(?i:\bans(?:wer)?\W{0,3}?(?:is\b|will be\b|[:=]))|\AA:|答案[是为]?")
_LETTER = re.compile(
    r"(?i:\b(?:ans(?:wer)?|option|choice)(?:\W{1,4}(?:is|will be|option|choice)){0,3}\W{1,5}([a-j]))(?=\W*\Z|[.):,])"
    r"|\A\W*(?i:hence|so|thus)?\W*([A-J])\W*\Z"
)
_FRACTION, _DECIMAL = r"\d+/[1-9]\d*(?!\.?\d)", r"\d+(?:,\d{3})*(?:\.\d+)?"
_NUMBER = re.compile(rf"\\[dt]?frac\{{\d+\}}\{{\d+\}}|(?<![A-Za-z0-9_)])-?(?:{_FRACTION}|{_DECIMAL})")
_OPERATOR = r"(?:[-+*/^\u00d7\u00f7]|\bx\b|\\times|\\cdot|\\div)"
_BEFORE_AN_OPERAND = re.compile(rf"{_OPERATOR}[\s$(]*\Z")
_AFTER_AN_OPERAND = re.compile(rf"[\s%)]*{_OPERATOR}[\s$(]*\d")
_WORD = re.compile(r"\w+")


class Conclusion(NamedTuple):
    value: str
    is_right: bool


def read_conclusion(working: str, answer: str, question: str = "") -> Conclusion | None:
    """Return None if the working arrives nowhere, or if the annotation is of a kind that cannot be compared."""
    answer = marked.answer if (marked := find_answer(answer)) else answer.strip()
    if not answer or answer.startswith(("[", "{")) or "\n" in answer:
        return None
    letter, value = _find_spellings(answer, question)
    tail = working[-_TAIL:].replace("**", "")
    if marked := find_answer(tail):
        return Conclusion(
            marked.answer, equality.is_right(letter, marked.answer) or equality.is_right(value, marked.answer)
        )
    sentences = [text.strip() for text in _SENTENCE_END.split(tail.replace(END_THINK, "\n")) if _WORD.search(text)]
    for sentence in reversed(sentences[-2:] if letter else []):
        if matches := _LETTER.findall(sentence):
            named = "".join(matches[-1]).upper()
            return Conclusion(named, named == letter)
    if not (value and sentences):
        return None
    if not equality.is_number(value):
        return _conclude_in_words(sentences[-1], value)
    last = next((sentence for sentence in reversed(sentences) if _NUMBER.search(sentence)), "")
    return _conclude_in_numbers(last, value, question)


def why_wrong(working: str, answer: str, question: str = "") -> str:
    """Return a clause that says where the working arrives, or empty text unless that is another answer."""
    conclusion = read_conclusion(working, answer, question)
    if conclusion is None or conclusion.is_right:
        return ""
    return f"its working arrives at {excerpt(conclusion.value, 60)}, and its annotation is {excerpt(answer, 60)}"


def as_traces(texts: Sequence[str], answer: str, question: str = "") -> list[str]:
    """Return a list's texts as they are if each is a solution of its own, and as one text if they are its steps.

    A step is a sentence or a calculation that states no answer, and a later step uses its result.
    """
    for place, text in enumerate(texts[:-1], 1):
        is_whole = THINK in text or END_THINK in text or find_answer(text) or _STATEMENT.search(text)
        if is_whole or not ("=" in text or text.rstrip().endswith((".", ":", "$", "\u3002"))):
            return list(texts)
        result = read_conclusion(text, answer, question)
        if result is not None and not any(result.value in later for later in texts[place:]):
            return list(texts)
    return ["\n\n".join(texts)] if texts else []


def _find_spellings(answer: str, question: str) -> tuple[str, str]:
    """Return the letter of the right option and its value. Either is empty if it is unknown."""
    options = dict(zip(LETTERS, (option.strip("$ ") for option in find_options(question)), strict=False))
    if len(answer) == 1 and answer in LETTERS:
        return answer, options.get(answer, "")
    return next((letter for letter, option in options.items() if option == answer), ""), answer


def _conclude_in_numbers(sentence: str, answer: str, question: str) -> Conclusion | None:
    stated = _STATEMENT.split(sentence)[-1]
    is_stated = stated != sentence and _NUMBER.search(stated) is not None
    text, given, results = stated if is_stated else sentence, _NUMBER.findall(question), []
    for number in _NUMBER.finditer(text):
        before = text[max(number.start() - 12, 0) : number.start()]
        if _BEFORE_AN_OPERAND.search(before) or _AFTER_AN_OPERAND.match(text, number.end()):
            continue
        if equality.is_right(answer, number[0]):
            return Conclusion(number[0], True)
        if is_stated or number[0] not in given or before.rstrip("$\\ ").endswith("="):
            results.append(number[0])
    return Conclusion(results[-1], False) if results else None


def _conclude_in_words(sentence: str, answer: str) -> Conclusion | None:
    stated = _STATEMENT.split(sentence)[-1]
    if set(_WORD.findall(answer.casefold())) <= set(_WORD.findall(stated.casefold())):
        return Conclusion(answer, True)
    value = stated.strip(" :.$")
    return Conclusion(value, equality.is_right(answer, value)) if value and stated != sentence else None
