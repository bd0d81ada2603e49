"""Rewrites a loosely formatted response in the form that its task accepts, for `orarl eval --lenient`.

An untuned model often knows the answer and not our format. A response that offers two answers is never rewritten.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

from orarl.tasks import spatial_grounding, spatial_intelligence
from orarl.tasks.annotations import read_annotation
from orarl.tasks.choices import LETTERS, letters_among, names_several, split_label
from orarl.tasks.formats import CLOSE, OPEN, after_reasoning, write_answer, write_json
from orarl.tasks.maths.marks import box, find_answer
from orarl.tasks.numbers import read_number, read_seconds, write_number
from orarl.tasks.registry import BUILT_IN
from orarl.tasks.task import VIOLATIONS, Task

_LONGEST = 100_000  # characters after the reasoning; a longer text is read only strictly
_TAGGED = re.compile(rf"{OPEN}((?:(?!{OPEN}).)*?)(?:{CLOSE}|\Z)", re.DOTALL | re.IGNORECASE)
_LEAD_IN = re.compile(
    r"(?:\b(?:answer|option|choice)(?: is| would be|\**:)|答案[是为:\uff1a])[:*\s]*(?:(?:option|choice) )?",
    re.IGNORECASE,
)
_HEDGE = re.compile(
    r"\b(?:or|maybe|perhaps)\b(?: maybe| it is)? [($]?(?:-?[0-9]|(?-i:[A-H])\b)|(?-i:\b[A-H], [A-H]\b)", re.IGNORECASE
)
_DENIAL = re.compile(r"\b(?:not|wrong|incorrect)\b", re.IGNORECASE)
_TIME = r"(?<![A-Za-z0-9.:])[0-9]+(?::[0-9]{2}){0,2}(?:\.[0-9]+)?(?![0-9])"
_SECONDS = r"(?: ?s(?:ec(?:ond)?s?)?\b)?"
_RANGE = re.compile(rf"({_TIME}){_SECONDS}(?: ?(?:to|and|until|-+>|[-~,\u2013\u2014]) ?)({_TIME})", re.IGNORECASE)
_OTHER_TIME_UNIT = re.compile(r"[0-9] ?(?:min|ms\b|h\b|hour|frame)|\bframes? [0-9]", re.IGNORECASE)
_QUANTITY = re.compile(
    r"(?<![A-Za-z0-9.^])[-\u2212]?(?:[0-9]+(?:[.,/][0-9]+)*|\.[0-9]+)"
    r"(?:e-?[0-9]+|[kKM]\b| (?:hundred|thousand|\w+illion))?"
)
_COORDINATE = r"\s*-?[0-9]+(?:\.[0-9]+)?\s*"
_BOX = re.compile(rf"[\[(]{_COORDINATE}(?:,{_COORDINATE}){{3}}[\])]|\({_COORDINATE},{_COORDINATE}\),\s*\([^()]*\)")


def respell(task: Task, response: str, annotation: Any) -> str:
    """Return the response's one answer in the task's format. A response that needs no help, or has none, stays."""
    read = next((read for name, read in _READERS.items() if task is BUILT_IN[name]), None)
    text = after_reasoning(response)
    if read is None or len(text) > _LONGEST or not task.measure(response, annotation)[VIOLATIONS]:
        return response
    answers: set[str] = set()
    with contextlib.suppress(ValueError):
        for part in _TAGGED.findall(text) or [text]:
            answers.update(read(part.strip().replace("\u00a0", " "), annotation))
        if len(answers) == 1:
            return f"{response[: response.rindex(text)]}{answers.pop()}"
    return response


def _find_conclusions(text: str) -> list[str]:
    """Return what a box holds, or else the line after each `The answer is`, or else the text without its headings."""
    text = re.sub(r"(?m)^#{1,6} .*\n", "", text)
    if marked := find_answer(text):
        conclusions = [marked.answer.removeprefix(r"\text{").strip("{} ")]
    else:
        parts = (re.sub(r"\A(?:\\\[|\$\$)\s*", "", part) for part in _LEAD_IN.split(text)[1:])
        conclusions = [part.partition("\n")[0].strip() for part in parts] or [text]
    if any(map(_HEDGE.search, conclusions)):
        raise ValueError("it offers several answers")
    return conclusions


def _read_letters(text: str, annotation: Any) -> Iterator[str]:
    """Read the first line and the last. Any other line that starts with a letter shows a list of the options."""
    letters = LETTERS if annotation not in letters_among(0) else letters_among(0)
    for conclusion in _find_conclusions(text):
        lines = re.sub(r"[*`$\"\u3002]|\A\[|\]\Z", "", conclusion).strip().splitlines()
        for number, line in enumerate(lines, 1):
            line = re.sub(r"\A(?:[Oo]ption|[Cc]hoice) ", "", line.strip())
            line = re.sub(r"(?<=\A[A-Z])(?:, | (?:because|since|is (?:the )?(?:correct|right|best))\b).*", "", line)
            letter, rest = split_label(line, letters)
            if letter and (names_several(line, letters) or re.match(r"is (?:not|wrong|incorrect)", rest)):
                raise ValueError("it does not choose that letter")
            if letter and (number in (1, len(lines)) or rest):
                yield write_answer(letter)


def _read_spans(text: str, annotation: Any) -> Iterator[str]:
    for conclusion in _find_conclusions(text):
        if _OTHER_TIME_UNIT.search(conclusion):
            raise ValueError("its times are not in seconds")
        times = re.findall(_TIME, conclusion)
        for ends in [times] if len(times) == 2 else _RANGE.findall(conclusion):
            start, end = map(read_seconds, ends)
            yield write_answer(f"{write_number(start)} to {write_number(end)}")


def _read_boxes(text: str, annotation: Any) -> Iterator[str]:
    for found in _BOX.findall(text) or [text]:
        for numbers in spatial_grounding.find_boxes(found):
            if isinstance(numbers, list):
                yield write_answer(write_json([read_number(number) for number in numbers]))


def _read_objects(text: str, annotation: Any) -> Iterator[str]:
    value = read_annotation(text[text.index("{") : text.rindex("}") + 1])
    if isinstance(value, dict):
        yield write_answer(_write_numbers(value))


def _write_numbers(value: Any) -> str:
    """Write JSON without the entries that hold text, such as a label, which no task reads."""
    if isinstance(value, dict):
        kept = (f'"{key}": {_write_numbers(item)}' for key, item in value.items() if not isinstance(item, str))
        return f"{{{', '.join(kept)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_write_numbers, value))}]"
    return write_number(read_number(value))


def _read_letters_or_quantities(text: str, annotation: Any) -> Iterator[str]:
    if isinstance(annotation, str):
        yield from _read_letters(text, annotation)
        return
    for conclusion in _find_conclusions(text):
        for number in _QUANTITY.findall(conclusion):
            if (quantity := spatial_intelligence.read_quantity(number)) is None:
                raise ValueError("it is no decimal number")
            yield spatial_intelligence.oracle(quantity)


def _read_maths(text: str, annotation: Any) -> Iterator[str]:
    """Read the last conclusion, as with boxes. For a number, a sentence serves if it holds no other."""
    has_lead_in = _LEAD_IN.search(text) is not None
    line = _find_conclusions(text if has_lead_in else text.rpartition("\n")[2])[-1]
    sentence = line.partition(". ")[0] if has_lead_in else line
    if _DENIAL.search(sentence):
        return
    ending = re.split(r" (?:is|are|equals) ", sentence)[-1].replace("**", "")
    numbers = _QUANTITY.findall(ending)
    is_in_words = len(numbers) == 1 and re.match(r"[A-Za-z]{2,},? ", ending) and not re.search(r"[\\^]", ending)
    yield box(numbers[0] if is_in_words else ending)


_READERS: dict[str, Callable[[str, Any], Iterator[str]]] = {
    "temporal_grounding": _read_spans,
    "spatial_grounding": _read_boxes,
    "tracking": _read_objects,
    "spatial_temporal_grounding": _read_objects,
    "segmentation": _read_objects,
    "video_qa": _read_letters,
    "multiple_choice": _read_letters,
    "spatial_intelligence": _read_letters_or_quantities,
    "math": _read_maths,
}
