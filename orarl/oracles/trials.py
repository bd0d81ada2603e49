"""Asks the run's reward function which of several texts it expects, on the first samples of each data source."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

from orarl.data.samples import Sample
from orarl.models.prompt_forms import PromptForms
from orarl.models.response_form import ThinkBlock
from orarl.oracles.finding import OracleText
from orarl.oracles.oracle import SCORE_TOLERANCE, Oracle, call_in_this_process, score_oracles
from orarl.rewards.reward_function import RewardFunction

MOST_TRIALS = 8  # after this many samples that do not tell the texts apart, a data source's choice stands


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
