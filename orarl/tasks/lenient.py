"""Rewrites a loosely formatted response in the form that its task accepts, for `orarl eval --lenient`.

An untuned model often knows the answer and not our format. A response that offers two answers is never rewritten.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

from orarl.tasks import spatial_grounding, spatial_intelligence
from orarl.tasks.annotations import read_annotation
from orarl.tasks.choices import names_several, split_label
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
_ANOTHER_LETTER = re.compile(r"[A-H](?:,| or | and |/) ?\(?[A-H]\b")
_TIME = r"(?<![\w.:])[0-9]+(?::[0-9]{2}){0,2}(?:\.[0-9]+)?(?![0-9])"
_SECONDS = r"(?: ?s(?:ec(?:ond)?s?)?\b)?"
_RANGE = re.compile(rf"({_TIME}){_SECONDS}(?: ?(?:to|and|until|-+>|[-~,\u2013\u2014]) ?)({_TIME})", re.IGNORECASE)
_OTHER_TIME_UNIT = re.compile(r"[0-9] ?(?:min|ms\b|h\b|hour|frame)|\bframes? [0-9]", re.IGNORECASE)
_QUANTITY = re.compile(r"(?<![\w.^])-?(?:[0-9]+(?:[.,/][0-9]+)*|\.[0-9]+)(?: (?:hundred|thousand|million|dozen))?")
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
            answers.update(read(part.strip(), annotation))
        if len(answers) == 1:
            return f"{response[: response.rindex(text)]}{answers.pop()}"
    return response


def _find_conclusions(text: str) -> list[str]:
    """Return the rest of the line after each `The answer is`, or else what a box holds, or else the whole text."""
    if marked := find_answer(text):
        return [marked.answer.removeprefix(r"\text{").strip("{} ")]
    return [part.partition("\n")[0].strip() for part in _LEAD_IN.split(text)[1:]] or [text]


def _read_letters(text: str, annotation: Any) -> Iterator[str]:
    for conclusion in _find_conclusions(text):
        first, *others = re.sub(r"[*`\"]|\A\[|\]\Z", "", conclusion).strip().splitlines() or [""]
        first = re.sub(r"\A(?:[Oo]ption|[Cc]hoice) |(?<=\A[A-H]),? (?:because|since|is correct)\b.*", "", first)
        letter, _ = split_label(first)
        lists_the_options = bool(others) and split_label(others[0].strip())[0] not in (None, letter)
        if names_several(first) or _ANOTHER_LETTER.match(first) or lists_the_options:
            raise ValueError("it names several options")
        if letter:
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
    if conclusions := [part.partition("\n")[0] for part in _LEAD_IN.split(text)[1:]]:
        yield box(conclusions[-1].partition(". ")[0])  # As with boxes, the last one counts.
    elif text:
        last_line = text.rpartition("\n")[2]
        yield box(re.split(r" (?:is|are|equals) ", last_line)[-1])


_READERS: dict[str, Callable[[str, Any], Iterator[str]]] = {
    "temporal_grounding": _read_spans,
    "spatial_grounding": _read_boxes,
    "tracking": _read_objects,
    "spatial_temporal_grounding": _read_objects,
    "segmentation": _read_objects,
    "video_qa": _read_letters,
    "spatial_intelligence": _read_letters_or_quantities,
    "math": _read_maths,
}
