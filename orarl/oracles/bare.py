"""Keeps bare answers from becoming the oracles of a model that reasons.

A *bare answer* is an oracle that holds the final answer and no working. A model is trained to write its oracles as
they stand, so bare answers teach it to stop reasoning. Such an oracle is *withheld*, and its group trains as in GRPO.

The *watch* finds the data sources on which the model reasons, although neither the data nor the chat template shows it.
It reads rollouts whose oracle is a bare answer. A rollout is *long* if far more text than the oracle has comes before
its answer. Text after the answer is no reasoning. With the oracle `42`:

    rollout                        scores as well    it shows
    6 * 7 = 42                     yes               that reasoning earns the reward
    42. That is a fine number      yes               that a direct answer earns it
    I would say that it is 42      no                that the reward function takes points off for the text before it
    6 * 8 = 48                     no                an attempt to reason
    Numbers are fine things        no                nothing, whatever part of the reward it gets
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from statistics import fmean
from typing import NamedTuple

from orarl.config import PREFIX, OracleSettings
from orarl.models.response_form import ResponseForm, ThinkBlock
from orarl.tasks.formats import END_THINK, THINK
from orarl.tasks.maths.marks import find_answer

_ADVICE = (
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
MODEL_REASONS = "the model's rollouts show that it reasons before it answers"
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

_LONGER_BY_FACTOR, _LONGER_BY_TOKENS = 2, 4
_FEWEST = 3  # It takes this many rollouts or groups to set or change a verdict.
_REMEMBERED = 64  # Of each kind of evidence, a source's earlier steps together weigh at most as much as this many.
_ATTEMPTS_AT_LEAST = 0.25  # of the failed rollouts. The length limit cuts many off before they show their working.
_LEAST_LEAD, _STANDARD_ERRORS = 0.1, 3
_TOLERANCE = 1e-6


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


def _shows_working(text: str) -> bool:
    """Return whether the text thinks in a block that is not empty, or calculates."""
    thoughts = text.rpartition(END_THINK)[0] if END_THINK in text else text.partition(THINK)[2]
    return bool(_count_words(thoughts) or _CALCULATION.search(text))


def is_as_good_as_bare(text: str, tokens: int) -> bool:
    """Return whether an oracle with words beyond its answer is too short to hold any reasoning."""
    return 0 < tokens <= _SHORT_ORACLE and not _shows_working(text)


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
    advice = [THINKING_OFF] * (_THINKS_BY_DEFAULT in reasons)
    advice += [_ADVICE] * bool(reasons - {NEEDS_A_DIALOGUE, NEEDLESS, HARMFUL})
    advice += [_DIALOGUE_ADVICE] * (NEEDS_A_DIALOGUE in reasons)
    return " ".join([*sentences, "Their groups train as in GRPO.", *advice])


class Rollout(NamedTuple):
    text: str
    tokens: int
    reward: float


class WatchedGroup(NamedTuple):
    oracle: Rollout
    rollouts: Sequence[Rollout]


def is_far_longer(tokens: float, oracle_tokens: int) -> bool:
    return tokens >= max(_LONGER_BY_FACTOR * oracle_tokens, oracle_tokens + _LONGER_BY_TOKENS)


@dataclass
class Evidence:
    """What the watch has seen of one data source. The counts fade, so they need not be whole."""

    reasons: bool = False  # the verdict
    for_reasoning: float = 0.0  # long rollouts that scored as well as their oracle
    against: float = 0.0  # short ones that did, and long ones that end in the oracle but did not
    attempts: float = 0.0  # the other long ones that show working, or end in an answer
    failures: float = 0.0  # all other rollouts, with the attempts
    groups: float = 0.0  # those with both long and short rollouts
    lead: float = 0.0  # the sum over those groups of the long rollouts' lead in reward
    squared_lead: float = 0.0

    def add(self, new: "Evidence") -> None:
        """Add a step's evidence, and change the verdict if the whole now speaks against it."""
        kinds = {
            ("for_reasoning", "against"): self.for_reasoning + self.against,
            ("attempts", "failures"): self.failures,
            ("groups", "lead", "squared_lead"): self.groups,
        }
        fading = {name: _REMEMBERED / max(count, _REMEMBERED) for names, count in kinds.items() for name in names}
        for field in fields(self)[1:]:
            setattr(self, field.name, fading[field.name] * getattr(self, field.name) + getattr(new, field.name))

        if sign := self._sign_of_lead():
            self.reasons = sign > 0
        elif self.for_reasoning + self.against >= _FEWEST and self.for_reasoning != self.against:
            self.reasons = self.for_reasoning > self.against or (self._attempts_often and self.against < self.attempts)
        elif self._attempts_often:
            self.reasons = True

    @property
    def _attempts_often(self) -> bool:
        return self.attempts >= max(_FEWEST, _ATTEMPTS_AT_LEAST * self.failures)

    def _sign_of_lead(self) -> float:
        """Return 1 if long rollouts clearly beat the short ones of their groups, -1 if the reverse, and otherwise 0."""
        if self.groups < _FEWEST:
            return 0
        mean = self.lead / self.groups
        error = math.sqrt(max(self.squared_lead / self.groups - mean**2, 0) / (self.groups - 1))
        return math.copysign(1, mean) if abs(mean) > max(_LEAST_LEAD, _STANDARD_ERRORS * error) else 0


def gather_evidence(groups: Sequence[WatchedGroup]) -> Evidence:
    seen, answers = Evidence(), {_plain(group.oracle.text) for group in groups}
    for oracle, rollouts in groups:
        rewards: dict[bool, list[float]] = {True: [], False: []}
        for rollout in rollouts:
            share = _find_answer_end(rollout.text, oracle.text) / max(len(rollout.text), 1)
            is_long = is_far_longer(share * rollout.tokens, oracle.tokens)
            rewards[is_long].append(rollout.reward)
            if rollout.reward >= oracle.reward - _TOLERANCE:
                seen.for_reasoning += is_long
                seen.against += not is_long
            elif is_long and _ends_in(rollout.text, [_plain(oracle.text)]):
                seen.against += 1
            else:
                seen.failures += 1
                seen.attempts += is_long and _is_attempt(rollout.text, answers)
        if all(rewards.values()):
            lead = fmean(rewards[True]) - fmean(rewards[False])
            seen.groups += 1
            seen.lead += lead
            seen.squared_lead += lead**2
    return seen


def _find_answer_end(text: str, oracle: str) -> int:
    """Return where the response has given its answer. One in which no answer can be found has it at its end."""
    if (marked := find_answer(text)) is not None:
        return marked.end
    answer = _plain(oracle if (marked := find_answer(oracle)) is None else marked.answer)
    ends = [match.end() for match in re.finditer(rf"(?<!\w){re.escape(answer)}(?!\w)", text, re.IGNORECASE)]
    if not ends or _ends_in(text, [answer]):
        return len(text)
    return ends[0] if _plain(text).startswith(answer) else ends[-1]


def _is_attempt(text: str, answers: Collection[str]) -> bool:
    return _shows_working(text) or find_answer(text) is not None or _ends_in(text, answers)


def _ends_in(text: str, answers: Collection[str]) -> bool:
    text = _plain(text)
    return any(answer and text.endswith(answer) and not text[: -len(answer)][-1:].isalnum() for answer in answers)


def _plain(text: str) -> str:
    return text.strip().rstrip(".").lower()
