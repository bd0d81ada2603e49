"""Maths: the score is 1 where the response's last marked answer equals the annotation's in value."""

import re
from fractions import Fraction
from typing import Any, NamedTuple

from orarl.errors import OraRLError, excerpt
from orarl.tasks import symbolic
from orarl.tasks.formats import CLOSE, OPEN, read_text_annotation
from orarl.tasks.numbers import GROUPED, UNSIGNED
from orarl.tasks.task import VIOLATIONS, Extra, Task

_HASHES = "####"
_BOXED = r"\boxed{"
_LONGER_BY = 1000  # An answer that has this many more characters than the annotation scores 0 without being read.

_BRACES = re.compile(r"\\(?:boxed|fbox)\s?\{|\\boxed [^\s${}\\]{1,99}|\\.|[{}]")
_BOX = re.compile(r"\\boxed|\\fbox")
_DECIMAL = rf"(?:{GROUPED}|{UNSIGNED}(?:e[-+]?[0-9]{{1,3}})?)"
_PLAIN_VALUE = re.compile(rf"([-+]?)({_DECIMAL})(?:/({_DECIMAL}))?\.?")
_LATEX_FRACTION = re.compile(rf"([-+]?)\\[dt]?frac\{{(-?{_DECIMAL})\}}\{{({_DECIMAL})\}}\.?")
_DECORATION = re.compile(r"\\?[$%]|\\[!,;]|\A[ $]*\*\*|\*\*(?=[ .%$]*\Z)|[\u20ac\u00a3]")
_NUMBER_FIRST = re.compile(r"[-+$.\\* ]{0,4}[0-9]")
_CHANGE_A_VALUE = "hundred|thousand|[a-z]+illion|dozen|lakh|crore|squared|cubed|factorial|times|plus|minus|but|not|and"
_UNIT_WORDS = re.compile(rf"(?<=[0-9])(?: (?!(?:{_CHANGE_A_VALUE})(?:s|ths?)?\b)[a-z]{{3,30}}){{1,3}}\.?\Z", re.I)
_HEADING = re.compile(r"[A-Za-z]{3}[A-Za-z :!.']*")
_SENTENCE = re.compile(r"(?<![\\\w])(?:[A-Za-z]{2,30}[,:]? ){3}[^0-9]{0,99}[0-9]")


class Marked(NamedTuple):
    start: int
    end: int
    answer: str


class Solution(NamedTuple):
    text: str  # the oracle
    answer: str


def parse(ground_truth: Any, extra_info: Extra) -> Solution:
    """Return the final answer, and a text that ends in it: the ground truth, or else `extra_info.solution`.

    The ground truth `2 + 2\\n#### 4` is its own text. The bare `4` gives `\\boxed{4}`, or with the solution `Add them.`
    it gives `Add them.\\n\\boxed{4}`.
    """
    text = read_text_annotation(ground_truth)
    marked = find_answer(text)
    answer = text if marked is None else marked.answer
    is_prose = marked is None and r"\text" not in text and _SENTENCE.search(text)
    is_worked = marked is not None and bool((text[: marked.start] + text[marked.end :]).strip("$. \n"))
    if not is_worked:
        working = extra_info.get("solution")
        text = working.strip() if isinstance(working, str) and working.strip() != text else ""
        if find_answer(text) is None:
            text = f"{text}\n{_BOXED}{answer}}}".lstrip()
    if is_prose or not answer or answer in ("inf", "-inf") or find_answer(text) is None:
        raise OraRLError(
            f"{excerpt(ground_truth)} is neither a final answer nor a solution that ends in `#### N` or a box"
        )
    if _value(answer) is None:
        symbolic.require()
    solution = Solution(text, answer)
    if not score(text, solution):
        raise OraRLError(f"the solution {excerpt(text)} does not end in the answer {excerpt(answer)}")
    return solution


def score(response: str, truth: Solution) -> float:
    marked = find_answer(response)
    if marked is None or not marked.answer or len(marked.answer) > len(truth.answer) + _LONGER_BY:
        return 0.0
    if marked.answer == truth.answer:
        return 1.0
    values = _value(marked.answer), _value(truth.answer)
    if None in values:
        return float(symbolic.are_equal(truth.answer, marked.answer))
    return float(values[0] == values[1])


def measure(response: str, truth: Solution) -> dict[str, float]:
    marked = find_answer(response)
    return {"accuracy": score(response, truth), VIOLATIONS: marked is None or not marked.answer}


def oracle(truth: Solution) -> str:
    return truth.text


def instruction(truth: Solution) -> str:
    """Ask for the same mark that the oracle uses."""
    marked = find_answer(truth.text)
    if marked is not None and truth.text.startswith(_HASHES, marked.start):
        return f"Work it out, and end with the answer on a line of its own, as in\n{_HASHES} 42"
    return f"Work it out, and end with the answer in a box, as in {_BOXED}42}}"


def find_answer(text: str) -> Marked | None:
    """Return the `#### N`, `\\boxed{...}` or answer tag that begins last."""
    hashes = _last_hashes(text)
    others = [marked for marked in (_last_box(text), _last_tag(text)) if marked is not None]
    if hashes is None or (others and _HEADING.fullmatch(hashes.answer)):
        return max(others, default=None)
    return max([hashes, *others])


def _last_hashes(text: str) -> Marked | None:
    """Find the last `#### N`. Markdown's headings look the same, so words are an answer only on the last line."""
    end = len(text)
    last_line = text.rstrip().rfind("\n")
    while (start := text.rfind(_HASHES, 0, end)) >= 0:
        line = text[start + len(_HASHES) : end].partition("\n")[0]
        answer = line.strip()
        if _NUMBER_FIRST.match(answer) or (answer and start > last_line):
            answer = _UNIT_WORDS.sub("", answer.partition(CLOSE)[0].rstrip())
            return Marked(start, start + len(_HASHES) + len(line), answer)
        end = start
    return None


def _last_box(text: str) -> Marked | None:
    """Pair the braces to find the last closed box: `\\boxed{\\frac{1}{2}} \\boxed{3` gives `\\frac{1}{2}`."""
    if not (first := _BOX.search(text)):
        return None
    opened: list[re.Match[str]] = []
    last = (-1, 0, 0, 0)  # where the box starts, where its content starts and ends, and where the box ends
    for match in _BRACES.finditer(text, first.start()):
        if match[0] == "}" and opened:
            opening = opened.pop()
            if opening[0] != "{":
                last = max(last, (opening.start(), opening.end(), match.start(), match.end()))
        elif match[0].endswith("{") and match[0] != r"\{":
            opened.append(match)
        elif match[0].startswith(r"\boxed "):  # It has no braces, as in `\boxed 2`.
            last = (match.start(), match.start() + len(_BOXED), match.end(), match.end())
    start, inside, inside_end, end = last
    return None if start < 0 else Marked(start, end, text[inside:inside_end].strip())


def _last_tag(text: str) -> Marked | None:
    start = text.rpartition(CLOSE)[0].rfind(OPEN)
    if start < 0:
        return None
    end = text.index(CLOSE, start)
    return Marked(start, end + len(CLOSE), text[start + len(OPEN) : end].strip())


def _value(answer: str) -> Fraction | None:
    """Return the exact value of a decimal or a fraction, such as `\\$1{,}000` or `-\\frac{1}{2}`, and else None."""
    text = _DECORATION.sub("", answer.replace("{,}", ",").replace("\u2212", "-")).strip().replace(" / ", "/")
    if len(text) > _LONGER_BY:
        return None
    match = _PLAIN_VALUE.fullmatch(text) or _LATEX_FRACTION.fullmatch(text)
    if match is None:
        return None
    sign, *parts = match.groups(default="1")
    numerator, denominator = (Fraction(part.replace(",", "")) for part in parts)
    if sign == "-":
        numerator = -numerator
    return numerator / denominator if denominator else None


TASK = Task(parse, score, oracle, instruction, store=oracle, measure=measure)
