"""Maths: the score is 1 where the response's last marked answer equals the annotation's in value."""

import re
from typing import Any, NamedTuple

from orarl.errors import OraRLError, excerpt
from orarl.tasks import choices
from orarl.tasks.annotations import is_placeholder, read_text_annotation, read_texts, unwrap
from orarl.tasks.formats import CLOSE, END_THINK, OPEN, after_reasoning
from orarl.tasks.maths import equality
from orarl.tasks.maths.conclusions import as_traces, read_conclusion, why_wrong
from orarl.tasks.maths.marks import HASHES, Marked, box, find_answer, find_boxes
from orarl.tasks.numbers import without_spaces
from orarl.tasks.task import VIOLATIONS, Extra, Task

_LONGEST = 10_000  # characters in an annotation's final answer
_MOST_PARTS = 30  # of an answer that is given as a list
_LONGER_BY = 1000  # An answer that has this many more characters than the annotation scores 0 without being read.
LOST_BACKSLASH = re.compile(r"[\a\x08\f\v][a-z]|\t(?:imes|ext|heta|an)|\r(?:ight|ho)")  # JSON reads \frac as \f, rac.
_UPRIGHT = re.compile(r"\\text[a-z]{0,6} ?\{[^{}]*\}")
_SENTENCE = re.compile(
    r"(?<![\\\w])(?:[A-Za-z]{2,30}[,:]? ){3}[^0-9]{0,99}[0-9]|[a-z$}]\.\s+[A-Z][a-z]+,? "
    r"|\A(?:So|Hence|Thus|Therefore|Then|Since|We|Let|It|This|Sorry|I(?= [a-z]{2})|(?:The|Final) answer|Answer)\b"
)
# A question with several blanks, or with one of these phrases, asks for its answers in an order.
_BLANK = re.compile(r"_{2,}|(?:\\_){2,}|\\underline ?\{(?:\s|\\[ ,;]|\\q?quad|\\hspace|\\phantom|~)|\\qquad(?= ?\$)")
_IN_ORDER = re.compile(
    r"\brespectively\W*\Z|\bin (?:that|this|\w+(?:scending|creasing)) order|\bordered (?:pair|triple)|分别[是为]\W*\Z"
    r"|\bfrom (?:the )?(?:least|smallest|lowest|greatest|largest|highest) to\b"
)


class Solution(NamedTuple):
    text: str  # the oracle
    answer: str
    option: str = ""  # the right one of the question's options, as in `(C) 42`, where the answer names it
    left_out: str = ""  # why `extra_info.solution` is not in the text
    is_ordered: bool = False  # The answer is a list whose order counts.


def parse(ground_truth: Any, extra_info: Extra) -> Solution:
    """Return the final answer, and a text that ends in it: the ground truth, or else `extra_info.solution`.

    The ground truth `2 + 2\\n#### 4` is its own text. The bare `4` gives `\\boxed{4}`, or with the solution `Add them.`
    it gives `Add them.\\n\\boxed{4}`.
    """
    text = _read_truth(ground_truth)
    marked = _find_final(text) or find_answer(text)
    answer = text if marked is None else marked.answer
    if is_placeholder(answer):
        raise OraRLError(f"{excerpt(answer)} is a placeholder, or what a spreadsheet made of an answer")
    if LOST_BACKSLASH.search(answer):
        raise OraRLError(f"{excerpt(answer)} has a control character in place of a backslash, which must be doubled")
    if len(answer) > _LONGEST:
        raise OraRLError(f"a final answer may have at most {_LONGEST:,} characters, and {excerpt(answer)} has more")
    question = given if isinstance(given := extra_info.get("question"), str) else ""
    traces, left_out = _read_traces(extra_info.get("solution")), ""
    if not _is_worked(text, marked) or _was_completed(text, traces, answer):
        working, left_out = _choose_working(traces, answer, question)
        text = "" if working == answer or (working == text and not _is_worked(text, marked)) else working
        if text and not any(map(str.isalpha, text)) and equality.is_number(text):  # It is an answer, and no working.
            text = box(answer if equality.is_right(answer, text) else text)
    if _find_final(text) is None or _lists_every_box(text, answer):
        text = f"{text}\n{box(answer)}".lstrip()
    if (marked is None and _is_prose(answer)) or not answer or answer in ("inf", "-inf") or _find_final(text) is None:
        raise OraRLError(
            f"{excerpt(ground_truth)} is neither a final answer nor a solution that ends in `#### N` or a box"
        )
    is_ordered = not answer.isalnum() and (len(_BLANK.findall(question)) > 1 or bool(_IN_ORDER.search(question)))
    solution = Solution(text, answer, _find_option(answer, question), left_out, is_ordered)
    if not score(text, solution):
        raise OraRLError(f"the solution {excerpt(text)} does not end in the answer {excerpt(answer)}")
    return solution


def score(response: str, truth: Solution) -> float:
    marked = _find_final(response)
    if marked is None or not marked.answer or len(marked.answer) > len(truth.answer) + _LONGER_BY:
        return 0.0
    answer = marked.answer
    if equality.is_right(truth.answer, answer, truth.is_ordered) or equality.is_right(truth.option, answer):
        return 1.0
    return float(truth.option.startswith(f"({answer.strip('()')})"))


def measure(response: str, truth: Solution) -> dict[str, float]:
    marked = _find_final(response)
    return {"accuracy": score(response, truth), VIOLATIONS: marked is None or not marked.answer}


def oracle(truth: Solution) -> str:
    return truth.text


def instruction(truth: Solution) -> str:
    """Ask for the same mark that the oracle uses."""
    final = after_reasoning(truth.text)
    marked = find_answer(final)
    names_an_option = truth.option and marked is not None and marked.answer in set(choices.LETTERS)
    what, example = ("right option's letter", "C") if names_an_option else ("answer", "42")
    if marked is not None and final.startswith(HASHES, marked.start):
        return f"Work it out, and end with the {what} on a line of its own, as in\n{HASHES} {example}"
    if marked is not None and final.startswith(OPEN, marked.start):
        return f"Work it out, and end with the {what} in tags, as in {OPEN}{example}{CLOSE}"
    return f"Work it out, and end with the {what} in a box, as in {box(example)}"


def _is_prose(answer: str) -> bool:
    """Return whether a text is made of sentences, as a solution is, and is therefore no final answer."""
    return not answer.isdecimal() and _SENTENCE.search(_UPRIGHT.sub("", answer)) is not None


def find_unused_box(solution: str) -> str | None:
    """Return what a solution boxes beside its final answer, if it boxes anything else."""
    final = after_reasoning(solution)
    if len(boxes := find_boxes(final)) < 2 or (marked := find_answer(final)) is None:
        return None
    others = (other.answer for other in boxes if other.end <= marked.start)
    return next((other for other in others if not equality.is_right(marked.answer, other)), None)


def _find_final(response: str) -> Marked | None:
    return find_answer(after_reasoning(response))


def _read_truth(ground_truth: Any) -> str:
    """Return the annotation as text. Several answers in a list make one answer that has them all."""
    if isinstance(ground_truth, str) and END_THINK in ground_truth:
        return ground_truth.strip()
    texts = [read_text_annotation(item) for item in read_texts(ground_truth)]
    if len(texts) == 1:
        return without_spaces(texts[0])
    if any(map(find_answer, texts)):
        return _choose_solution(texts)
    if not all(texts) or len(texts) > _MOST_PARTS or any(map(is_placeholder, texts)):
        return ""
    distinct = [
        text for place, text in enumerate(texts) if not any(equality.is_right(other, text) for other in texts[:place])
    ]
    return ", ".join(distinct) if len(distinct) in (1, len(texts)) else ""  # A repeat shows votes, and not parts.


def _read_traces(solution: Any) -> list[str]:
    """Return the texts of a cell of worked solutions, apart from placeholders."""
    texts = [item.strip() for item in read_texts(solution) if isinstance(item, str)]
    return [unwrap(text) if text.startswith(OPEN) else text for text in texts if text and not is_placeholder(text)]


def _was_completed(text: str, traces: list[str], answer: str) -> bool:
    """Return whether a prepared annotation is these texts with a box added, or several of them joined."""
    joined = "\n\n".join(traces)
    return text == f"{joined}\n{box(answer)}" or (len(traces) > 1 and text == joined)


def _choose_working(texts: list[str], answer: str, question: str) -> tuple[str, str]:
    """Return the working that arrives at the answer, or else empty text and the reason."""
    traces = as_traces(texts, answer, question)
    if len(traces) > 1:
        conclusions = ((trace, read_conclusion(trace, answer, question)) for trace in traces)
        right = next((trace for trace, conclusion in conclusions if conclusion and conclusion.is_right), "")
        return right, "" if right else f"none of its {len(traces)} solutions arrives at {excerpt(answer)}"
    working = "".join(traces)
    is_answer = _find_final(working) is not None or (not any(map(str.isalpha, working)) and equality.is_number(working))
    reason = "" if is_answer else why_wrong(working, answer, question)  # A wrong answer makes the annotation unusable.
    return "" if reason else working, reason


def _choose_solution(texts: list[str]) -> str:
    """Take texts that each mark an answer for alternatives, which must agree, and others for one solution's steps."""
    first, *others = answers = [marked.answer if (marked := find_answer(text)) else "" for text in texts]
    if all(equality.is_right(first, other) for other in others):
        return texts[0]
    if all(answers) and all(END_THINK in text for text in texts):
        raise OraRLError(f"its solutions arrive at different answers, {excerpt(answers)}")
    return "\n\n".join(texts)


def _is_worked(text: str, marked: Marked | None) -> bool:
    if marked is None:
        return False
    return END_THINK in text or bool((text[: marked.start] + text[marked.end :]).strip("$. \n"))


def _lists_every_box(solution: str, answer: str) -> bool:
    """Return whether the solution boxes the answer's parts in different places, so that it needs a box with all."""
    if "," not in answer or find_unused_box(solution) is None:
        return False
    return equality.is_right(answer, ", ".join(marked.answer for marked in find_boxes(after_reasoning(solution))))


def _find_option(answer: str, question: str) -> str:
    options = choices.find_options(question)
    for letter, option in zip(choices.LETTERS, options, strict=False):
        if answer == letter or (answer == option.strip("$ ") and options.count(option) == 1):
            return f"({letter}) {option}"
    return ""


TASK = Task(parse, score, oracle, instruction, store=oracle, measure=measure)
