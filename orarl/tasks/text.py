"""Tasks whose answer is plain text: a short text that has one or several right wordings, or a label from a fixed set.

The answer is all that follows the reasoning, with or without answer tags.
"""

import functools
import json
import re
import unicodedata
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

from orarl.errors import OraRLError, excerpt
from orarl.tasks.annotations import read_text_annotation, read_texts
from orarl.tasks.formats import after_reasoning, read_answer
from orarl.tasks.task import VIOLATIONS, Extra, Task

LABELS = "labels"  # the key of extra_info that lists the fixed set

_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"  # These scripts have no spaces, so each character counts as a word.
_LETTER = rf"[^\s!-/:-@\[-`{{-~\u00a1\u00ab\u00bb\u00bf\u060c\u061f\u0964\u2000-\u206f\u3000-\u303f{_IDEOGRAPHS}]"
_WORD = re.compile(rf"[{_IDEOGRAPHS}]|(?:(?<![\w-])-(?=\d))?{_LETTER}+(?:(?<=\d)[.,:/]\d+)*(?:\+\+|#)?")
_WITHIN_A_WORD = re.compile(r"['\u2019]|(?<=\b[a-z])\.(?=[a-z]\b)|(?<=\d),(?=\d{3}\b)")  # it's, U.S. and 1,000
_ARTICLES = ("a", "an", "the")
_NO_ANSWER = re.compile(r"(?i:n/a|nan)|#(?:N/A|[A-Z/0]+[!?])")  # Unlike in maths, `none` or a date may be an answer.


class Label(NamedTuple):
    name: str
    among: tuple[str, ...]  # the fixed set, which is empty if the sample does not list it


def _split_words(text: str) -> list[str]:
    """Return the words without case, punctuation and articles, as SQuAD compares them.

    Unlike there, -3.5 is not 35, C++ is not C, and `vitamin A` keeps its last word.
    """
    text = unicodedata.normalize("NFKC", text).casefold().replace("\u2212", "-").strip()
    *words, last = _WORD.findall(_WITHIN_A_WORD.sub("", text)) or [text]
    return [*(word for word in words if word not in _ARTICLES), last]


def _parse_answers(ground_truth: Any, extra_info: Extra) -> list[str]:
    items = read_texts(ground_truth)
    if any(isinstance(item, list | dict) for item in items):
        raise OraRLError(f"{excerpt(ground_truth)} is no text or list of texts. Name a part, as in answer=answers.text")
    texts = (str(item).lower() if isinstance(item, bool) else read_text_annotation(item) for item in items)
    if not (answers := [text for text in dict.fromkeys(texts) if text and not _NO_ANSWER.fullmatch(text)]):
        raise OraRLError(f"{excerpt(ground_truth)} holds no answer")
    return answers


def _measure_answer(response: str, answers: list[str]) -> dict[str, float]:
    said = _read_answer(response)
    words, right = _split_words(said), list(map(_split_words, answers))
    f1 = max(2 * (Counter(words) & Counter(other)).total() / (len(words) + len(other)) for other in right)
    return {"exact_match": float(words in right), "F1": f1, VIOLATIONS: not said}


def _store_answers(answers: list[str]) -> str:
    is_plain = len(answers) == 1 and not answers[0].startswith("[")
    return answers[0] if is_plain else json.dumps(answers, ensure_ascii=False)


@functools.lru_cache(4096)
def simplify_label(text: str) -> str:
    """Return a label as it is compared: `**Card_arrival**.` gives `card arrival`, and `A+` keeps its sign."""
    words = " ".join(unicodedata.normalize("NFKC", text).casefold().replace("_", " ").split())
    return words.strip(".*`'\" ") or words


@functools.lru_cache(16)
def _index_labels(labels: tuple[str, ...]) -> dict[str, str]:
    return {simplify_label(label): label for label in labels}


def parse_label(ground_truth: Any, extra_info: Extra) -> Label:
    name, *others = _parse_answers(ground_truth, extra_info) if ground_truth != "N/A" else [ground_truth]
    if others:
        raise OraRLError(f"{excerpt(ground_truth)} names several labels, and the task has one right label")
    listed = extra_info.get(LABELS)
    among = tuple(listed) if isinstance(listed, list) and listed and isinstance(listed[0], str) else ()
    if among and simplify_label(name) not in _index_labels(among):
        raise OraRLError(f"{excerpt(name)} is none of the labels {excerpt(among)}")
    return Label(_index_labels(among).get(simplify_label(name), name), among)


def _measure_label(response: str, label: Label) -> dict[str, float]:
    said = simplify_label.__wrapped__(_read_answer(response))  # A response may be too long to keep in the cache.
    is_label = said in _index_labels(label.among) if label.among else bool(said)
    return {"accuracy": float(said == simplify_label(label.name)), VIOLATIONS: not is_label}


def _ask_for_label(label: Label) -> str:
    return (
        f"Answer with one of these labels alone: {'; '.join(label.among)}" if label.among else "Give the label alone."
    )


def _read_answer(response: str) -> str:
    return read_answer(response) or after_reasoning(response)


EXACT_MATCH = Task(
    _parse_answers,
    score=lambda response, answers: _measure_answer(response, answers)["exact_match"],
    oracle=lambda answers: answers[0],
    instruction=lambda answers: "Give the answer alone, in as few words as possible.",
    store=_store_answers,
    measure=_measure_answer,
)
TOKEN_F1 = replace(EXACT_MATCH, score=lambda response, answers: _measure_answer(response, answers)["F1"])
LABEL = Task(
    parse_label,
    score=lambda response, label: _measure_label(response, label)["accuracy"],
    oracle=lambda label: label.name,
    instruction=_ask_for_label,
    store=lambda label: _store_answers([label.name]),
    measure=_measure_label,
)
