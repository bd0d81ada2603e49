"""Writes, measures and scores each sample's oracle for `orarl data check`."""

import sys
from collections.abc import Mapping
from typing import Any

from orarl.config import OracleSettings
from orarl.data.audit import Fault
from orarl.data.samples import Sample
from orarl.errors import MissingExtra, OraRLError, excerpt
from orarl.models.turns import find_turn_end, read_generation_config, starts_in_think_block
from orarl.oracles.finding import check_oracle_key, find_oracle_text
from orarl.oracles.oracle import build_oracle
from orarl.oracles.writers import choose_writer, our_family
from orarl.rewards.reward_function import Reward


class Length:
    """A model's tokenizer, and the response limit of its run."""

    def __init__(self, model: str, max_tokens: int, template_options: Mapping[str, Any], runs_code: bool) -> None:
        from transformers import AutoTokenizer

        try:
            self.tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=runs_code)
        except (OSError, ValueError) as error:
            raise OraRLError(f"Cannot load the tokenizer of {model}: {error}") from None
        self.turn_end, self.max_tokens = find_turn_end(self.tokenizer, read_generation_config(model)), max_tokens
        self.in_think_block = starts_in_think_block(self.tokenizer, template_options)


class OracleJudge:
    def __init__(self, reward: Reward, full_score: float, settings: OracleSettings, length: Length | None) -> None:
        self._reward, self._full_score, self._settings, self._length = reward, full_score, settings, length
        self._layouts: dict[tuple[str, ...], Sample] = {}  # a sample of each set of columns
        self.scorers: set[str] = set()

    def judge(self, sample: Sample, is_trained: bool) -> Fault | None:
        """An oracle of validation data is never used, but one that fails shows that no answer can score."""
        scorer, length = self._reward.choose(sample), self._length
        self.scorers.add(f"{scorer.__module__}.{getattr(scorer, '__name__', 'compute_score')}")
        self._layouts.setdefault((*sample, *(sample.get("extra_info") or ())), sample)
        writer = choose_writer(sample, scorer, length is not None and length.in_think_block)
        if not (source := find_oracle_text(sample, self._settings, writer)).text:
            return "oracle_missing", source.origin
        response, named = source.text, f"the oracle {excerpt(source.text)}, from {source.origin},"
        if length is not None:
            limit = length.max_tokens if is_trained else sys.maxsize
            oracle = build_oracle("", source, length.tokenizer, length.turn_end, limit)
            if oracle.fault is not None:
                return f"oracle_{oracle.fault.value}", f"{named} {oracle.reason}"
            response = length.tokenizer.decode(oracle.token_ids, skip_special_tokens=True)
        try:
            score = self._reward.score(sample, response)
        except MissingExtra:
            raise
        except Exception as error:  # the user's function may raise anything
            return "reward_failed", f"{named} makes the reward function raise {excerpt(error)}"
        if not score >= self._full_score - 1e-6:
            return "oracle_below_full_score", f"{named} scores {score:.4g}"
        return None

    def scores_with_our_tasks(self, sample: Sample) -> bool:
        return our_family(sample, self._reward.choose(sample)) is not None

    def finish(self) -> None:
        check_oracle_key(self._layouts.values(), self._settings)
