"""Finds the answers that a text marks: with `#### N`, with `\\boxed{...}`, or with answer tags."""

import functools
import re
from typing import NamedTuple

from orarl.tasks.formats import CLOSE, OPEN

HASHES = "####"
_BOXED = r"\boxed{"

_BRACES = re.compile(r"\\(?:boxed|fbox)\s?\{|\\boxed (?![A-Za-z]{2}|[A-Za-z] [a-z])[^\s${}]{1,99}(?![^\s$}])|\\.|[{}]")
_BOX = re.compile(r"\\boxed|\\fbox")
_NUMBER_FIRST = re.compile(r"[-+\u2212$.\\* ]{0,4}[0-9]")
_NUMBERED_HEADING = re.compile(r"[* ]{0,4}[0-9]{1,2}(?:(?:\.[0-9]{1,2})?[.):]\**|st|nd|rd|th) +\S")
_WORDS = re.compile(r"[* ]{0,4}(?:[0-9.]{1,5} [A-Z][a-z]{2}|[A-Za-z]{3}|[\u4e00-\u9fff]{2}).*")
_NOT_WORDS = re.compile(r"\\(?:text|mathrm|q?quad|[][() ,;])|[\s${}*]")
_NAME = r"(?:(\\?\w{1,9}) ?= ?)?"
# What may stand between two boxes of one list, such as `cm, or x =`.
_JOINT = re.compile(rf"(?:[,;\uff0c\u3001]|(?:\w+ ?)?,? ?(?:\b(?:or|and)\b(?: maybe| perhaps)?|或|和)) ?{_NAME}")
_NAME_BEFORE = re.compile(rf"{_NAME}\Z")
_LONGEST_JOINT = 60


class Marked(NamedTuple):
    start: int
    end: int
    answer: str


@functools.lru_cache(8)  # Reading one annotation asks about the same text several times.
def find_answer(text: str) -> Marked | None:
    """Return the `#### N`, `\\boxed{...}` or answer tag that begins last."""
    others = [marked for marked in (_join_last_boxes(text), _last_tag(text)) if marked is not None]
    hashes = _last_hashes(text, has_other_marks=bool(others))
    return max([*others, hashes] if hashes else others, default=None)


def find_boxes(text: str) -> list[Marked]:
    """Pair the braces to find the closed boxes: `\\boxed{\\frac{1}{2}} \\boxed{3` gives only `\\frac{1}{2}`."""
    if not (first := _BOX.search(text)):
        return []
    opened: list[re.Match[str]] = []
    spans: list[tuple[int, int, int, int]] = []  # where a box starts, where its content starts and ends, and its end
    for match in _BRACES.finditer(text, first.start()):
        if match[0] == "}" and opened:
            if (opening := opened.pop())[0] != "{":
                while spans and spans[-1][0] > opening.start():  # A box within this one is part of its content.
                    spans.pop()
                spans.append((opening.start(), opening.end(), match.start(), match.end()))
        elif match[0].endswith("{") and match[0] != r"\{":
            opened.append(match)
        elif match[0].startswith(r"\boxed "):  # It has no braces, as in `\boxed 2`.
            spans.append((match.start(), match.start() + len(_BOXED), match.end(), match.end()))
    return [Marked(start, end, _BOX.sub("", text[left:right]).strip()) for start, left, right, end in spans]


def box(answer: str) -> str:
    return f"{_BOXED}{answer}}}"


def _join_last_boxes(text: str) -> Marked | None:
    """Read the boxes that end the text as one list: `x = \\boxed{3} or x = \\boxed{8}` gives `3, 8`."""
    if not (boxes := find_boxes(text)):
        return None
    first = len(boxes) - 1
    while first:
        gap = text[boxes[first - 1].end : boxes[first].start]
        if len(gap) > _LONGEST_JOINT or not _JOINT.fullmatch(_only_words(gap)):
            break
        first -= 1
    answers = [marked.answer for marked in boxes[first:]]
    if len(answers) > 1:
        before = (_only_words(text[max(marked.start - 20, 0) : marked.start]) for marked in boxes[first:])
        names = [match[1] if (match := _NAME_BEFORE.search(words)) else None for words in before]
        if all(names) and len(set(names)) == len(names):  # as in `y = \boxed{8}, x = \boxed{3}`
            answers = [f"{name} = {answer}" for name, answer in zip(names, answers, strict=True)]
    return Marked(boxes[first].start, boxes[-1].end, ", ".join(answers))


def _only_words(text: str) -> str:
    return " ".join(_NOT_WORDS.sub(" ", text).split())


def _last_hashes(text: str, has_other_marks: bool) -> Marked | None:
    """Find the last `#### N`. Markdown's headings look the same, so words are an answer only on the last line."""
    end = len(text)
    last_line = text.rstrip().rfind("\n")
    doubtful = None  # such as `#### 3 Apples`, which is an answer only if the text has no other
    while (start := text.rfind(HASHES, 0, end)) >= 0:
        line = text[start + len(HASHES) : end].partition("\n")[0]
        answer = line.partition(CLOSE)[0].strip()
        if (_NUMBER_FIRST.match(answer) or (answer and start > last_line)) and not _NUMBERED_HEADING.match(answer):
            marked = Marked(start, start + len(HASHES) + len(line), answer)
            if not _WORDS.fullmatch(answer):
                return marked
            doubtful = doubtful or marked
        end = start
    return None if has_other_marks else doubtful


def _last_tag(text: str) -> Marked | None:
    start = text.rpartition(CLOSE)[0].rfind(OPEN)
    if start < 0:
        return None
    end = text.index(CLOSE, start)
    return Marked(start, end + len(CLOSE), text[start + len(OPEN) : end].strip())
