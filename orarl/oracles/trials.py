"""Asks the run's reward function, on each data source's first samples, which text it expects and what it pays."""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from statistics import median_low
from typing import NamedTuple

from orarl.config import PREFIX
from orarl.errors import OraRLError
from orarl.models.response_form import PromptForms, ThinkBlock
from orarl.oracles.finding import OracleText
from orarl.oracles.oracle import SCORE_TOLERANCE, Oracle, call_in_this_process, score_oracles
from orarl.rewards.reward_function import RewardFunction
from orarl.samples.sample import Sample, as_text, describe, ground_truth

MOST_TRIALS = 8  # after this many samples that do not tell the texts apart, a data source's choice stands
PROBES = 4  # samples of each data source


class Trials:
    def __init__(
        self,
        reward_function: RewardFunction,
        reward_range: tuple[float, float] = (0, 1),
        forms: PromptForms | None = None,
    ) -> None:
        self.reward_function = reward_function
        self.forms = forms or PromptForms()
        self._lowest_score, self._full_score = reward_range
        self._settled: dict[Hashable, int] = {}
        self._counts = Counter[Hashable]()

    def score(self, sample: Sample, texts: Sequence[OracleText]) -> list[Oracle]:
        """Score each text. One that follows an open think block closes it first, as it will have to in training."""
        if (form := self.forms.of(sample)).block is ThinkBlock.OPEN:
            texts = [replace(t, text=t.text and form.fit(t.text, t.final, t.is_bare)) for t in texts]
        oracles, count = [Oracle.without_tokens(text) for text in texts], len(texts)
        if self.reward_function.needs_reward_model:
            return oracles
        call = call_in_this_process(self.reward_function, self.forms.tokenizer)
        return score_oracles([sample] * count, oracles, [self._lowest_score] * count, call)

    def is_full(self, sample: Sample, text: OracleText) -> bool:
        return self.score(sample, [text])[0].rank >= self._full_score - SCORE_TOLERANCE

    def choose(
        self, question: str, sample: Sample, texts: Sequence[OracleText], ends_in_last_resort: bool = False
    ) -> OracleText:
        """Return the first of the texts that score best. The sample's data source keeps the answer to `question`.

        A last resort counts only if the function rejects all the other texts.
        """
        key = question, len(texts), str(sample.get("data_source"))
        if key not in self._settled:
            oracles = self.score(sample, texts)
            ranks = [oracle.rank for oracle in oracles]
            if ends_in_last_resort and any(oracle.fault is None for oracle in oracles[:-1]):
                ranks.pop()
            self._counts[key] += 1
            if len(set(ranks)) > 1 or self._counts[key] == MOST_TRIALS:
                self._settled[key] = ranks.index(max(ranks))
        return texts[self._settled.get(key, 0)]


class Probe(NamedTuple):
    sample: Sample
    text: OracleText
    score: float  # minus infinity if it has none


def measure_wrong_score(trials: Trials, probes: Sequence[Probe], reward_range: tuple[float, float]) -> float:
    """Return what one sample's oracle typically earns on another sample, where it is a wrong answer in the right form.

    That is 0.1 for a function that pays so much for the format. It is minus infinity if these samples cannot show it,
    as under a function that pays a good text well whatever the annotation.
    """
    scores, middle = [], sum(reward_range) / 2
    for one, other in itertools.pairwise(probes):
        if one.text != other.text and as_text(ground_truth(one.sample)) != as_text(ground_truth(other.sample)):
            score = trials.score(one.sample, [other.text])[0].rank
            if math.isfinite(score) and (score <= middle or score < min(one.score, other.score) - SCORE_TOLERANCE):
                scores.append(score)
    return median_low(scores or [-math.inf])


def refuse_unstated_range(probes: Sequence[Probe], reward_range: tuple[float, float]) -> None:
    """Raise if an oracle scores above the range that the run assumes, since every success would then be misjudged."""
    best, (lowest, highest) = max(probes, key=lambda probe: probe.score), reward_range
    if best.score > highest + SCORE_TOLERANCE:
        raise OraRLError(
            f"The oracle of [{describe(best.sample)}] scores {best.score:g}, but rewards are assumed to end at "
            f"{highest:g}. State your reward function's lowest and highest score, as in "
            f"++{PREFIX}.reward_range=[{lowest:g},{best.score:g}]"
        )
