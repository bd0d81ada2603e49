"""Keeps bare answers from becoming the oracles of a model that reasons.

A *bare answer* is an oracle that holds the final answer and no working. A model is trained to write its oracles as
they stand, so bare answers teach it to stop reasoning. Such an oracle is *withheld*, and its group trains as in GRPO.
"""

import re
from collections import Counter
from collections.abc import Mapping

from orarl.config import PREFIX, OracleSettings
from orarl.models.response_form import ResponseForm, ThinkBlock
from orarl.tasks.formats import END_THINK, THINK
from orarl.tasks.maths.marks import find_answer

ADVICE = (
    f"To give those groups an oracle, put worked solutions in a column, and name it as in ++{PREFIX}.oracle.key="
    "extra_info.solution. A stronger model can write them (orarl teacher generate), and +orarl=auto uses the model's "
    "own. "
    f"If the model should answer directly, set ++{PREFIX}.oracle.bare=always."
)
THINKING_OFF = (
    "To turn thinking off, set ++data.apply_chat_template_kwargs.enable_thinking=false under verl, or give "
    """orarl data check the flag --chat-template-kwargs '{"enable_thinking": false}'. Under EasyR1, give """
    "data.override_chat_template a copy of the template that begins with {% set enable_thinking = false %}."
)
_THINKS_BY_DEFAULT = f"the chat template opens a {THINK} block while thinking is on, so the model is expected to reason"
NEEDS_A_DIALOGUE = "an agent loop replays only a list of messages"
NEEDLESS, HARMFUL = "the model mostly succeeds on it", "imitating them lowered the reward"
_DIALOGUE_ADVICE = (
    "To give a sample of an agent loop an oracle, put the messages of a good run of the loop, with its tool calls, in "
    f"extra_info.oracle, or in a column that ++{PREFIX}.oracle.key names."
)
WATCH_NOTE = "The run will withhold a task's bare answers if the model turns out to reason on it."
# Tags, LaTeX commands, and the Chinese for "so", "therefore", "final", "correct", "the answer" and "is".
_MARKUP = re.compile(r"</?\w+>|\\[A-Za-z]+|所以|因此|最终|正确|答案|[是为]")
_WORD = re.compile(r"\w+")
_FORMAT_WORDS = frozenset({"the", "final", "correct", "answer", "option", "is", "so", "therefore"})

_SHORT_ORACLE = 16  # tokens
# A calculation with its result, as in `16 * 6 = 96` or `(5 - 2) \times 3 = 9`.
_CALCULATION = re.compile(
    r"[\d)]\s{0,2}(?:[-+*/x^\u00d7\u00f7]|\\times|\\cdot|\\div)[\s($]{0,4}\d[^=\n]{0,40}=[\s$(-]{0,4}\d"
)


def is_bare(text: str, annotation: str) -> bool:
    """Return whether the text says no more than the annotation's final answer and the usual words around it.

    For the annotation `4`, the text `The answer is \\boxed{4}.` is bare, and `2 + 2 = \\boxed{4}` is not.
    """
    if _count_words(text.rpartition(END_THINK)[0]):
        return False
    marked = find_answer(text)
    # The marked answer may spell the annotation in another way. Several lines in tags, such as a program, are work.
    if marked is not None and "\n" not in marked.answer.strip():
        text = f"{text[: marked.start]} {text[marked.end :]}"
    final = find_answer(annotation)  # The annotation may itself be a worked solution.
    surplus = _count_words(text) - _count_words(annotation if final is None else final.answer)
    return surplus.keys() <= _FORMAT_WORDS


def shows_working(text: str) -> bool:
    """Return whether the text thinks in a block that is not empty, or calculates."""
    thoughts = text.rpartition(END_THINK)[0] if END_THINK in text else text.partition(THINK)[2]
    return bool(_count_words(thoughts) or _CALCULATION.search(text))


def is_as_good_as_bare(text: str, tokens: int) -> bool:
    """Return whether an oracle with words beyond its answer is too short to hold any reasoning."""
    return 0 < tokens <= _SHORT_ORACLE and not shows_working(text)


def _count_words(text: str) -> Counter[str]:
    return Counter(_WORD.findall(_MARKUP.sub(" ", text).lower()))


def why_withheld(settings: OracleSettings, form: ResponseForm, is_maths: bool) -> str:
    """Return why a sample's bare answer is withheld from the start, or empty text if it is not."""
    if settings.bare == "always":
        return ""
    if settings.bare == "never":
        return f"{PREFIX}.oracle.bare=never"
    if form.block is ThinkBlock.OPEN and form.has_switch and not is_maths:
        return _THINKS_BY_DEFAULT
    if form.is_required:
        place = f"opens a {THINK} block" if form.block is ThinkBlock.OPEN else "has a channel for thoughts"
        return f"the chat template {place}, so the model is expected to reason"
    if is_maths:
        return "this is maths data, on which a model is expected to reason"
    return ""


def describe_withheld(counts: Mapping[tuple[str, str], int], totals: Mapping[str, int]) -> str:
    """Tell the user of withheld oracles. `counts` has them by task and reason, and `totals` has each task's samples."""
    sentences = [
        f"{count} of {totals[task]} samples of {task} have no oracle, because {reason}."
        if reason == NEEDS_A_DIALOGUE
        else f"The oracles of {task} are withheld, because {reason}."
        if reason in (NEEDLESS, HARMFUL)
        else f"{count} of {totals[task]} oracles of {task} are bare answers, and are withheld because {reason}."
        for (task, reason), count in counts.items()
    ]
    reasons = {reason for _, reason in counts}
    advice = [THINKING_OFF] * (_THINKS_BY_DEFAULT in reasons) + [ADVICE] * bool(
        reasons - {NEEDS_A_DIALOGUE, NEEDLESS, HARMFUL}
    )
    advice += [_DIALOGUE_ADVICE] * (NEEDS_A_DIALOGUE in reasons)
    return " ".join([*sentences, "Their groups train as in GRPO.", *advice])
