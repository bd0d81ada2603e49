"""The oracle as a row of tokens, and what happens to a bad one: it is left out, counted and named."""

import enum
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from orarl.config import PREFIX
from orarl.errors import OraRLError, excerpt
from orarl.models.turns import TurnEnd
from orarl.oracles.finding import OracleText

logger = logging.getLogger(__name__)


class Fault(enum.Enum):
    """Why an oracle is left out. The values name the metrics."""

    MISSING = "missing"
    TOO_LONG = "too_long"
    REJECTED = "rejected"


_SET_TEXT = f"put the response in extra_info.oracle, or set {PREFIX}.oracle.key or {PREFIX}.oracle.template"
_FIXES = {
    Fault.MISSING: f"Repair the annotations, or {_SET_TEXT}.",
    Fault.TOO_LONG: "Raise data.max_response_length, or shorten the oracles: they are never cut.",
    Fault.REJECTED: f"Write the oracles as the reward function expects: {_SET_TEXT}. "
    f"If that score is a good one, set {PREFIX}.reward_range.",
}


@dataclass(frozen=True)
class Oracle:
    sample: str  # names the sample for the user
    source: OracleText
    token_ids: list[int]
    score: float | None = None
    fault: Fault | None = None
    reason: str = ""

    def scored(self, score: float | None, lowest: float) -> "Oracle":
        """This oracle after the reward function has run; a `score` of None means that it raised."""
        if self.fault is not None:
            return self
        if score is None:
            return replace(self, fault=Fault.REJECTED, reason="could not be scored (the error is logged above)")
        if score <= lowest:
            reason = f"scored {score:g}, and the reward range starts at {lowest:g}"
            return replace(self, score=score, fault=Fault.REJECTED, reason=reason)
        return replace(self, score=score)

    def __str__(self) -> str:
        if not self.source.text:
            return f"[{self.sample}] has no oracle: {self.source.origin}"
        verdict = self.reason or f"scored {self.score:g}"
        return f"[{self.sample}] the oracle {excerpt(self.source.text)}, from {self.source.origin}, {verdict}"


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


def refuse_mostly_bad(oracles: Sequence[Oracle], which: str = "the first step's") -> None:
    """A few bad oracles are the data's fault, but more than half are a wrong setup."""
    counts = Counter(oracle.fault for oracle in oracles if oracle.fault is not None)
    if 2 * counts.total() > len(oracles):
        commonest = counts.most_common(1)[0][0]
        example = next(oracle for oracle in oracles if oracle.fault is commonest)
        raise OraRLError(
            f"{counts.total()} of {which} {len(oracles)} oracles are unusable. "
            f"For example, {example}. {_FIXES[commonest]}"
        )


class OracleLedger:
    """Reports on each step's oracles, and remembers across steps which samples it has named."""

    def __init__(self) -> None:
        self._named: set[tuple[str, OracleText]] = set()
        self._has_shown_one = False

    def record(self, oracles: Sequence[Oracle]) -> dict[str, float]:
        """Return the step's metrics."""
        bad = [oracle for oracle in oracles if oracle.fault is not None]
        counts = Counter(oracle.fault for oracle in bad)
        if not self._has_shown_one and len(bad) < len(oracles):
            logger.info("orarl: for example, %s.", next(oracle for oracle in oracles if oracle.fault is None))
            self._has_shown_one = True

        for oracle in bad:
            if (oracle.sample, oracle.source) not in self._named:
                self._named.add((oracle.sample, oracle.source))
                logger.warning("orarl: %s. Its group trains without an oracle.", oracle)

        metrics = {f"orarl/oracles_{fault.value}": float(counts[fault]) for fault in Fault}
        if scores := [oracle.score for oracle in oracles if oracle.score is not None]:
            metrics["orarl/oracle_score_mean"] = sum(scores) / len(scores)
            metrics["orarl/oracle_score_min"] = min(scores)
        return metrics
