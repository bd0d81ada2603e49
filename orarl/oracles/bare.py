"""Keeps bare answers from becoming the oracles of a model that reasons.

A *bare answer* is an oracle that holds the final answer and no working. A model is trained to write its oracles as
they stand, so bare answers teach it to stop reasoning. Such an oracle is *withheld*, and its group trains as in GRPO.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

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
_DIALOGUE_ADVICE = (
    "To give a sample of an agent loop an oracle, put the messages of a good run of the loop, with its tool calls, in "
    f"extra_info.oracle, or in a column that ++{PREFIX}.oracle.key names."
)
WATCH_NOTE = "The run will withhold a task's bare answers if the model turns out to reason on it."
# Tags, LaTeX commands, and the Chinese for "so", "therefore", "final", "correct", "the answer" and "is".
_MARKUP = re.compile(r"</?\w+>|\\[A-Za-z]+|所以|因此|最终|正确|答案|[是为]")
_WORD = re.compile(r"\w+")
_FORMAT_WORDS = frozenset({"the", "final", "correct", "answer", "option", "is", "so", "therefore"})

SHORT_ORACLE = 16  # The watch takes an oracle of at most this many tokens for a bare answer, whatever its words.
_LONGER_BY_FACTOR, _LONGER_BY_TOKENS = 2, 4  # A rollout is far longer than its oracle if it exceeds both.
_FEWEST_LONG_ROLLOUTS = 3
_ROLLOUTS_REMEMBERED = 64  # A task's earlier steps together weigh at most as much as this many rollouts.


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
        else f"{count} of {totals[task]} oracles of {task} are bare answers, and are withheld because {reason}."
        for (task, reason), count in counts.items()
    ]
    reasons = {reason for _, reason in counts}
    advice = [THINKING_OFF] * (_THINKS_BY_DEFAULT in reasons) + [ADVICE] * bool(reasons - {NEEDS_A_DIALOGUE})
    advice += [_DIALOGUE_ADVICE] * (NEEDS_A_DIALOGUE in reasons)
    return " ".join([*sentences, "Their groups train as in GRPO.", *advice])


@dataclass
class Evidence:
    """What the watch has seen of one task's rollouts that count, in groups with a bare oracle."""

    long: float = 0.0  # how many were far longer than their oracle
    total: float = 0.0

    @property
    def shows_reasoning(self) -> bool:
        return self.long >= _FEWEST_LONG_ROLLOUTS and 2 * self.long > self.total


class BareWatch:
    """Finds the tasks on which the model reasons, although the data and the template do not show it.

    Only rollouts that earn a reward or open a think block count, so a model that merely rambles keeps its oracles.
    """

    REASON = "most of the model's rollouts that score or think are far longer than their oracles"

    def __init__(self) -> None:
        self.evidence: dict[str, Evidence] = {}  # by task

    def observe(self, task: str, rollout_lengths: Sequence[int], oracle_lengths: Sequence[int]) -> None:
        """Add a step's rollouts that count, each with its oracle's length. A verdict of reasoning stands."""
        evidence = self.evidence.setdefault(task, Evidence())
        if evidence.shows_reasoning:
            return
        fading = _ROLLOUTS_REMEMBERED / max(evidence.total, _ROLLOUTS_REMEMBERED)
        long = sum(
            rollout >= max(_LONGER_BY_FACTOR * oracle, oracle + _LONGER_BY_TOKENS)
            for rollout, oracle in zip(rollout_lengths, oracle_lengths, strict=True)
        )
        evidence.long = fading * evidence.long + long
        evidence.total = fading * evidence.total + len(rollout_lengths)

    def withholds(self, task: str) -> bool:
        return task in self.evidence and self.evidence[task].shows_reasoning
