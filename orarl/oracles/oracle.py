"""An oracle's tokens, its score, and the verdict on it. An unusable oracle is left out, counted and named."""

import enum
import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from orarl.config import PREFIX
from orarl.errors import MissingExtra, OraRLError, excerpt
from orarl.models.turns import TurnEnd
from orarl.oracles.bare import describe_withheld
from orarl.oracles.finding import OracleText
from orarl.rewards.failures import UnusableFunction, describe_failure
from orarl.rewards.reward_function import RewardFunction
from orarl.samples.sample import Sample

logger = logging.getLogger(__name__)

SCORE_TOLERANCE = 1e-6  # a score this near to the top of its range counts as the top


class Fault(enum.Enum):
    """Why an oracle is left out. The values name the metrics."""

    MISSING = "missing"
    TOO_LONG = "too_long"
    REJECTED = "rejected"
    BARE = "bare"  # It is withheld, as a bare answer for a model that reasons, or on the first stage's word.


_SET_TEXT = f"put the response in extra_info.oracle, or set ++{PREFIX}.oracle.key or ++{PREFIX}.oracle.template"
_FIXES = {
    Fault.MISSING: f"Repair the annotations, or {_SET_TEXT}.",
    Fault.TOO_LONG: "Raise data.max_response_length, or shorten the oracles: they are never cut.",
    Fault.REJECTED: f"Write the oracles as the reward function expects: {_SET_TEXT}. "
    f"If that score is a good one, set ++{PREFIX}.reward_range. If the function asks for reasoning that the data "
    f"lacks, set ++{PREFIX}.oracle.bare=never.",
}


@dataclass(frozen=True)
class Oracle:
    sample: str  # names the sample for the user
    source: OracleText
    token_ids: list[int]
    score: float | None = None
    fault: Fault | None = None
    reason: str = ""  # describes the fault
    error: BaseException | None = None  # what the reward function raised
    dialogue_turns: Sequence[list[int]] = ()  # `token_ids` turn by turn, if the user's agent loop replays them
    wrong_score: float = -math.inf  # what a wrong answer in the right form earns on its data source

    @property
    def turns(self) -> list[list[int]]:
        """What a host replays in the sampler's place."""
        return list(self.dialogue_turns) or ([self.token_ids] if self.token_ids else [])

    @classmethod
    def without_tokens(cls, source: OracleText) -> "Oracle":
        """Return an oracle that will only be scored, by its text."""
        return cls("", source, [], fault=None if source.text else Fault.MISSING)

    def scored(self, score: float | BaseException | None, lowest: float) -> "Oracle":
        """Return this oracle with the verdict on its score. It must beat `lowest` and a wrong answer.

        In place of a score, pass the reward function's error, or None if the host has logged that and dropped the row.
        """
        if self.fault is not None:
            return self
        if score is None:
            return replace(self, fault=Fault.REJECTED, reason="could not be scored (the error is logged above)")
        if isinstance(score, BaseException):
            reason = f"could not be scored, because {describe_failure(score)}"
            return replace(self, fault=Fault.REJECTED, reason=reason, error=score)
        if score > max(lowest, self.wrong_score + SCORE_TOLERANCE):
            return replace(self, score=score)
        reason = f"scored {score:g}, and the reward range starts at {lowest:g}"
        if score > lowest:
            reason = f"scored {score:g}, and a wrong answer earns {self.wrong_score:g}"
        return replace(self, score=score, fault=Fault.REJECTED, reason=reason)

    def withheld(self, reason: str) -> "Oracle":
        return Oracle(self.sample, self.source, [], fault=Fault.BARE, reason=reason)

    @property
    def rank(self) -> float:
        """The score, for comparing two texts. One without a score ranks lowest."""
        return -math.inf if self.score is None or math.isnan(self.score) else self.score

    @property
    def verdict(self) -> str:
        if not self.source.text:
            return self.source.origin
        outcome = self.reason or ("will be scored in the run" if self.score is None else f"scored {self.score:g}")
        return f"the oracle {excerpt(self.source.text)}, from {self.source.origin}, {outcome}"

    def __str__(self) -> str:
        if not self.source.text:
            return f"[{self.sample}] has no oracle: {self.verdict}"
        return f"[{self.sample}] {self.verdict}"


# A host's way to call the reward function. It returns each oracle's score, or the error that the function raised on it.
RewardCall = Callable[[Sequence[Sample], Sequence[Oracle]], Sequence[float | BaseException]]


def build_oracle(sample: str, source: OracleText, tokenizer: Any, turn_end: TurnEnd, max_tokens: int) -> Oracle:
    """Tokenize the text as a response that the model could have sampled."""
    if not source.text:
        return Oracle(sample, source, [], fault=Fault.MISSING)
    token_ids = turn_end.encode(tokenizer, source.text)
    if len(token_ids) == 1 or turn_end.comes_early(token_ids):
        return Oracle(sample, source, [], fault=Fault.MISSING, reason="ends the model's turn before its own end")
    if len(token_ids) > max_tokens:
        reason = f"takes {len(token_ids)} tokens, over the response limit of {max_tokens}"
        return Oracle(sample, source, [], fault=Fault.TOO_LONG, reason=reason)
    return Oracle(sample, source, token_ids)


def score_oracles(
    samples: Sequence[Sample], oracles: Sequence[Oracle], lowest_scores: Sequence[float], call: RewardCall
) -> list[Oracle]:
    """Return each oracle with its score and its verdict.

    One that already has a fault is not scored, and nor is a dialogue, which lacks the tools' answers until a step.
    """
    judged = list(oracles)
    positions = [place for place, oracle in enumerate(oracles) if oracle.fault is None and not oracle.dialogue_turns]
    if not positions:
        return judged
    outcomes = call([samples[position] for position in positions], [oracles[position] for position in positions])
    for position, outcome in zip(positions, outcomes, strict=True):
        if isinstance(outcome, MissingExtra | UnusableFunction):  # that is no fault of the sample
            raise outcome
        judged[position] = oracles[position].scored(outcome, lowest_scores[position])
    return judged


def call_in_this_process(reward_function: RewardFunction, tokenizer: Any = None) -> RewardCall:
    """Return a call that scores each oracle's text or, given a tokenizer, what a host would decode of it."""

    def score(sample: Sample, oracle: Oracle) -> float | Exception:
        text = oracle.source.text
        if tokenizer is not None:
            tokens = oracle.token_ids or tokenizer.encode(text, add_special_tokens=False)
            text = tokenizer.decode(tokens, skip_special_tokens=True)
        try:
            return reward_function.score(sample, text)
        except Exception as error:  # the user's function may raise anything
            return error

    return lambda samples, oracles: list(map(score, samples, oracles))


def refuse_mostly_bad(oracles: Sequence[Oracle], which: str = "the first step's") -> None:
    """Raise if more than half of the oracles are unusable, which shows a wrong setup and not a few bad samples.

    A withheld bare answer is no fault of the setup, and does not count against it.
    """
    counts = Counter(oracle.fault for oracle in oracles if oracle.fault not in (None, Fault.BARE))
    if 2 * counts.total() > len(oracles):
        commonest = counts.most_common(1)[0][0]
        example = next(oracle for oracle in oracles if oracle.fault is commonest)
        of_template = example.source.fix if commonest is Fault.REJECTED else ""
        fix = "" if example.source.dialogue and example.score is None else _FIXES[commonest]  # The reason names it.
        raise OraRLError(
            f"{counts.total()} of {which} {len(oracles)} oracles are unusable. "
            f"For example, {example}. {fix} {of_template}".rstrip()
        ) from example.error


def count_withheld(oracles: Sequence[Oracle], tasks: Sequence[str]) -> Counter[tuple[str, str]]:
    """Count the withheld bare answers by their task and the reason."""
    pairs = zip(oracles, tasks, strict=True)
    return Counter((task, oracle.reason) for oracle, task in pairs if oracle.fault is Fault.BARE)


class OracleLedger:
    """Reports on each step's oracles, and remembers across steps which samples it has named."""

    def __init__(self) -> None:
        self._named: set[tuple[str, OracleText | str]] = set()
        self._has_shown_one = False
        self._explained: set[tuple[str, str]] = set()  # the tasks whose oracles are withheld, each with the reason

    def record(self, oracles: Sequence[Oracle], tasks: Sequence[str]) -> dict[str, float]:
        """Log each unusable oracle the first time that it occurs, and return the step's metrics."""
        bad = [oracle for oracle in oracles if oracle.fault is not None]
        counts = Counter(oracle.fault for oracle in bad)
        if not self._has_shown_one and len(bad) < len(oracles):
            logger.info("orarl: for example, %s.", next(oracle for oracle in oracles if oracle.fault is None))
            self._has_shown_one = True

        withheld = count_withheld(oracles, tasks)
        if new := {key: count for key, count in withheld.items() if key not in self._explained}:
            self._explained.update(new)
            logger.warning("orarl: in this step, %s", describe_withheld(new, Counter(tasks)))
        for oracle in bad:
            if oracle.fault is not Fault.BARE and (oracle.sample, oracle.source) not in self._named:
                self._named.add((oracle.sample, oracle.source))
                logger.warning("orarl: %s. Its group trains without an oracle.", oracle)

        unworked = [oracle for oracle in oracles if oracle.source.left_out]
        for oracle in unworked:
            if (oracle.sample, oracle.source.left_out) not in self._named:
                self._named.add((oracle.sample, oracle.source.left_out))
                logger.warning("orarl: [%s] loses its solution, because %s.", oracle.sample, oracle.source.left_out)

        metrics = {f"orarl/oracles_{fault.value}": float(counts[fault]) for fault in Fault}
        metrics["orarl/solutions_left_out"] = float(len(unworked))
        if scores := [oracle.score for oracle in oracles if oracle.score is not None]:
            metrics["orarl/oracle_score_mean"] = sum(scores) / len(scores)
            metrics["orarl/oracle_score_min"] = min(scores)
        return metrics
