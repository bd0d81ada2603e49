"""Writes, measures and scores each sample's oracle for `orarl data check`."""

import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

from orarl.config import OracleSettings
from orarl.errors import OraRLError
from orarl.models.response_form import PromptForms
from orarl.models.turns import find_turn_end, load_tokenizer, read_generation_config
from orarl.oracles.bare import WATCH_NOTE, describe_withheld
from orarl.oracles.finding import OracleText, check_oracle_key
from orarl.oracles.oracle import SCORE_TOLERANCE, Fault, Oracle, build_oracle, call_in_this_process, score_oracles
from orarl.oracles.texts import OracleTexts
from orarl.rewards.reward_function import RewardFunction
from orarl.samples.sample import Sample, lookup
from orarl.tasks.task import AGREEING_OVERLAP
from orarl.toolkit.check.constant_answers import ConstantAnswers


class ResponseLimit:
    """The most tokens that a response may have, with the tokenizer that counts them."""

    def __init__(self, model: str, max_tokens: int, template_options: Mapping[str, Any], runs_code: bool) -> None:
        try:
            self.tokenizer = load_tokenizer(model, runs_code)
        except (OSError, ValueError) as error:
            raise OraRLError(f"Cannot load the tokenizer of {model}: {error}") from None
        self.max_tokens = max_tokens
        self.turn_end = find_turn_end(self.tokenizer, read_generation_config(model), template_options)
        self.forms = PromptForms(self.tokenizer, template_options, self.turn_end)
        self.form = self.forms.usual


class OracleJudge:
    def __init__(
        self, reward: RewardFunction, full_score: float, settings: OracleSettings, limit: ResponseLimit | None
    ) -> None:
        self._reward = reward
        self._full_score = full_score
        self._lowest_score = min(0, full_score - 1)  # the command is told only the top of the range
        self._settings = settings
        self._limit = limit
        forms, reward_range = limit.forms if limit else PromptForms(), (self._lowest_score, full_score)
        # Only training samples choose the training data's texts, as in a run.
        self._training_texts = OracleTexts(settings, reward, reward_range, forms)
        self._validation_texts = OracleTexts(settings, reward, reward_range, forms)
        self._solution_texts: dict[str | None, OracleTexts] = {}  # by the format of the answer
        self.constant_answers = ConstantAnswers(reward, self._training_texts.writers)
        self._samples = Counter[str]()  # the training samples of each task
        self._bare = Counter[tuple[str, str]]()  # their bare answers, by task and by any reason to withhold them
        self._layouts: dict[tuple[str, ...], Sample] = {}  # one sample for each set of columns
        self.reward_functions: set[str] = set()  # the names of those that have scored

    def judge(self, sample: Sample, is_trained: bool) -> tuple[str, str] | None:
        """Return the kind of the oracle's fault and the reason, or None if the oracle earns the full score.

        An oracle of validation data is never used, but if it fails, no response to that sample can score.
        """
        function = self._reward.resolve(sample)
        self.reward_functions.add(f"{function.__module__}.{getattr(function, '__name__', 'compute_score')}")
        self._layouts.setdefault((*sample, *(sample.get("extra_info") or ())), sample)
        texts = self._training_texts if is_trained else self._validation_texts
        oracle = self.score(sample, text := texts.find(sample), is_trained)
        if is_trained:
            task = str(sample.get("data_source"))
            self._samples[task] += 1
            if text.is_bare:
                self._bare[task, texts.why_withheld(sample)] += 1
        if oracle.fault in (Fault.MISSING, Fault.TOO_LONG):
            return f"oracle_{oracle.fault.value}", oracle.verdict
        if oracle.score is None:
            return "reward_failed", oracle.verdict
        if is_trained:
            self.constant_answers.add(sample)
        if oracle.score > self._full_score + SCORE_TOLERANCE:
            return "oracle_above_full_score", oracle.verdict
        has_mask = lookup(sample, "extra_info.segmentation_output") and self.scores_with_our_tasks(sample)
        if oracle.score >= self._full_score * (AGREEING_OVERLAP if has_mask else 1) - SCORE_TOLERANCE:
            return ("solution_left_out", text.left_out) if text.left_out and is_trained else None
        fix = f". {text.fix}" if text.fix and oracle.fault is Fault.REJECTED else ""
        return "oracle_below_full_score", oracle.verdict + fix

    def find(self, sample: Sample) -> tuple[Oracle, str]:
        """Return a training sample's scored oracle, and why a run withholds it from the start, if it does."""
        text = self._training_texts.find(sample)
        return self.score(sample, text), self._training_texts.why_withheld(sample) if text.is_bare else ""

    def score(self, sample: Sample, text: OracleText, is_trained: bool = True) -> Oracle:
        if self._limit is None:
            oracle = Oracle.without_tokens(text)
            call = call_in_this_process(self._reward)
        else:
            max_tokens = self._limit.max_tokens if is_trained else sys.maxsize
            oracle = build_oracle("", text, self._limit.tokenizer, self._limit.turn_end, max_tokens)
            call = call_in_this_process(self._reward, self._limit.tokenizer)
        return score_oracles([sample], [oracle], [self._lowest_score], call)[0]

    def complete_solution(self, sample: Sample, answer_format: str | None) -> tuple[str, str]:
        """Return `extra_info.solution` as a whole response for any model, and why it is left out, if it is."""
        if answer_format not in self._solution_texts:
            settings = OracleSettings(key="extra_info.solution", template=answer_format)
            scores = self._lowest_score, self._full_score
            self._solution_texts[answer_format] = OracleTexts(settings, self._reward, scores, PromptForms())
        found = self._solution_texts[answer_format].find(sample)
        return found.text, found.left_out

    def takes_oracle_of(self, sample: Sample, other: Sample) -> bool:
        """Return whether the other sample's oracle earns the full score as a response to this one."""
        return self.score(sample, self._training_texts.find(other)).rank >= self._full_score - SCORE_TOLERANCE

    def scores_with_our_tasks(self, sample: Sample) -> bool:
        return self._training_texts.writers.find_scoring_task(sample) is not None

    def describe_writers(self) -> list[str]:
        return self._training_texts.describe()

    def describe_bare_answers(self) -> dict[str, Any]:
        """Count the training samples whose oracle is a bare answer. These are no fault of the data."""
        withheld = {(task, reason): count for (task, reason), count in self._bare.items() if reason}
        notes = [describe_withheld(withheld, self._samples)] if withheld else []
        kept = self._bare.total() - sum(withheld.values())
        if kept and self._settings.bare == "auto":
            notes.append(f"{kept} training oracles are bare answers that will train. {WATCH_NOTE}")
        return {"withheld": sum(withheld.values()), "kept": kept, "notes": notes}

    def finish(self) -> None:
        """Raise if the oracle's key was a column of none of the samples."""
        check_oracle_key(self._layouts.values(), self._settings)
