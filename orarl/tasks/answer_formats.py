"""Lets a built-in task follow a format of answer that the user states, or that the prompt asks for.

A format is text with one slot, such as `Answer: {answer}`. The task goes on reading and writing its own form, and the
functions here translate between the two.
"""

import functools
import re

from orarl.tasks.formats import CLOSE, END_THINK, OPEN, THINK, after_reasoning, read_answer, write_answer
from orarl.tasks.maths.marks import HASHES, box, find_answer

KEY = "answer_format"  # in the `record` of a prepared sample
BARE = SLOT = "{answer}"
BOX, TAGS, AFTER_HASHES = box(SLOT), write_answer(SLOT), f"{HASHES} {SLOT}"
UNKNOWN = ""  # The prompt asks for some format, and we cannot tell which.

_MAY_ASK = re.compile(r"answer|repl|respon|output|format|return|only|just|alone|else")
_MARKS = {
    TAGS: re.compile(OPEN),
    BOX: re.compile(r"(?:answer|letter)[^\n]{0,80}\\boxed|\\boxed[^\n]{0,40}answer", re.IGNORECASE),
    AFTER_HASHES: re.compile(rf"(?:answer|letter)[^\n]{{0,60}}(?: |as in\n)['\"`]?{HASHES}", re.IGNORECASE),
}
_LINE = re.compile(
    r"\b(?i:form|format|formatted|end|finish|conclude|line|reply|respond|output|write|answer)\b[^.?]{0,100}?"
    r"(?P<before>(?:(?<=['\"`\u201c])[A-Za-z][A-Za-z ]{0,24}|(?i:\b(?:the )?(?:final |correct )?answer))(?::| is:?) ?)"
    r"(?P<bracket>\()?(?:[XN]\b|LETTER\b|\$[A-Za-z_]+\b(?![$^=])|<[\w ]{1,30}>|\[[\w ]{1,30}\]|\{[\w ]{1,30}\}|\.\.\.)"
)
_WHAT = r"(?:letter|number|label|word|phrase|answer|option)"
_BARE = re.compile(
    rf"\b(?:answer|reply|respond|output|return|give)(?: with| using)? (?:only|just) (?:with )?(?:\S+ ){{0,3}}{_WHAT}\b"
    rf"|\b(?:answer|reply|respond)(?: the question)? (?:with|using|in) (?:one|a single|the) (?:\S+ )?(?:letter|word)\b"
    rf"|\b(?:answer|reply|respond|output|give)\b[^.?\n]{{0,40}}(?:{_WHAT} (?:only|alone)[.:,]|and nothing else)",
    re.IGNORECASE,
)
_OTHER = re.compile(
    r"\b(?:end|finish|conclude|begin|start|format) your (?:reply|response|answer|output)|\blast line of your\b"
    r"|\byour (?:reply|response|output) (?:should|must)\b"
    r"|\b(?:answer|reply|respond|response|output)\b[^.?\n]{0,30}\b(?:(?:in|as) (?:\w+ ){0,2}(?:JSON|XML|YAML)\b"
    r"|following format|<\w+>[^\n]{0,20}</\w+>)",
    re.IGNORECASE,
)


def find_asked(prompt: str) -> str | None:
    """Return the format that the prompt asks for, `UNKNOWN`, or None if it asks for none.

    A demand on the answer's value, such as "Express your answer as a fraction", is no format.
    """
    if not _MAY_ASK.search(prompt.lower()):
        return None
    if mark := next((name for name, pattern in _MARKS.items() if pattern.search(prompt)), None):
        return mark
    if line := _LINE.search(prompt):
        return line["before"] + (f"({SLOT})" if line["bracket"] else SLOT)
    return UNKNOWN if _OTHER.search(prompt) else BARE if _BARE.search(prompt) else None


@functools.lru_cache(64)
def find_own(instruction: str) -> str:
    """Return the format that a built-in task's instruction asks for."""
    return next((mark for mark in _MARKS if mark.partition(SLOT)[0] in instruction), BARE)


def ask_for(answer_format: str, instruction: str) -> str:
    """Return a task's instruction, with its example in this format."""
    start = max(instruction.rfind(", as in"), 0)
    if (example := find_answer(instruction[start:])) is None:
        return f"{instruction}\nWrite it as {answer_format.replace(SLOT, '...')}"
    demand = re.sub(r" (?:in a box|in tags|on a line of its own)\Z", "", instruction[:start])
    demand = demand.replace("Work it out, and end with the", "Give only the") if answer_format == BARE else demand
    return f"{demand}, as in {answer_format.replace(SLOT, example.answer)}"


def write(answer_format: str, oracle: str, answer: str) -> str:
    """Return a task's oracle in this format. `answer` is its final answer, and any working stays before that."""
    final = answer_format.replace(SLOT, answer)
    marked = find_answer(oracle)
    if oracle == answer or read_answer(oracle) == answer or marked is None:
        return "".join(oracle.rpartition(END_THINK)[:2]) + final
    if answer_format != BARE and oracle[marked.start : marked.end] == final:
        return oracle
    before = oracle[: marked.start]
    is_own_line = not oracle[marked.end :].strip() and (not before or before.endswith(("\n", END_THINK)))
    working = (before if is_own_line else oracle).rstrip()
    if answer_format == BARE and working:  # Only a think block may precede an answer that must stand alone.
        return f"{THINK}{working.replace(THINK, '').replace(END_THINK, chr(10)).strip()}{END_THINK}{final}"
    return f"{working}\n{final}".lstrip()


def read(answer_format: str, response: str) -> str:
    """Return the response's last answer in this format, in the tags that every built-in task reads, or empty text."""
    text = after_reasoning(response)
    if answer_format in _MARKS:
        return write_answer(marked.answer) if (marked := find_answer(text)) else ""
    before, _, after = (part.strip() for part in answer_format.partition(SLOT))
    if before:
        *earlier, text = re.split(re.escape(before), text, flags=re.IGNORECASE)
        if not earlier:
            return ""
    if after:
        text = text.rpartition(after)[0]
    answer = text.strip("* \n").removesuffix(".").strip("* ")  # Markdown's bold and a full stop are no part of it.
    return "" if OPEN in answer or CLOSE in answer else write_answer(answer)
