"""Measures how much of each task's reward one constant answer earns. A model can learn that without looking."""

import contextlib
import random
from collections import Counter, defaultdict
from statistics import fmean
from typing import Any

from orarl.data.samples import Sample, as_text, ground_truth
from orarl.oracles.writers import Writers
from orarl.rewards.reward_function import RewardFunction
from orarl.tasks.guesses import find_commonest, write_guesses
from orarl.tasks.registry import BUILT_IN, TASKS, read_truth

_SAMPLES, _SAMPLES_FOR_A_USERS_FUNCTION = 200, 50  # A user's function may call a sandbox or a model.
_FEWEST = 2  # One sample's own annotation is a perfect constant answer.


class ConstantAnswers:
    def __init__(self, reward: RewardFunction, writers: Writers) -> None:
        self._reward, self._writers = reward, writers
        self._random = random.Random(0)
        self._seen = Counter[str]()
        self._drawn: dict[str, list[Sample]] = defaultdict(list)  # for each data source, an even draw from all of it

    def add(self, sample: Sample) -> None:
        source = str(sample.get("data_source"))
        self._seen[source] += 1
        drawn, without_media = self._drawn[source], {**sample, "images": None, "videos": None}
        if len(drawn) < (_SAMPLES if self._reward.is_ours(sample) else _SAMPLES_FOR_A_USERS_FUNCTION):
            drawn.append(without_media)
        elif (place := self._random.randrange(self._seen[source])) < len(drawn):
            drawn[place] = without_media

    def measure(self) -> dict[str, dict[str, Any]]:
        """Return the best answer that was tried for each data source, with its mean score and the number of samples."""
        results = {}
        for source, samples in sorted(self._drawn.items()):
            if len(samples) >= _FEWEST and (guesses := self._guess(samples)):
                scores = {guess: fmean(self._score(sample, guess) for sample in samples) for guess in guesses}
                best = max(scores, key=scores.__getitem__)
                results[source] = {"answer": best, "score": scores[best], "rows": len(samples)}
        return results

    def _guess(self, samples: list[Sample]) -> list[str]:
        family = self._writers.find_scoring_task(samples[0]) or ""
        if family not in BUILT_IN or TASKS[family] is not BUILT_IN[family]:
            by_truth = {as_text(ground_truth(sample)): sample for sample in samples}
            commonest = find_commonest(as_text(ground_truth(sample)) for sample in samples)
            return list(filter(None, (self._writers.write(by_truth[truth]).text for truth in commonest)))
        annotations = []
        for sample in samples:
            with contextlib.suppress(ValueError):
                extra = sample.get("extra_info") or {}
                annotations.append(read_truth(TASKS[family], ground_truth(sample), extra, sample.get("data_source")))
        return write_guesses(family, annotations, samples[0].get("extra_info") or {}) if annotations else []

    def _score(self, sample: Sample, response: str) -> float:
        """Give 0 where the reward function fails, which it may on an answer that suits another sample."""
        with contextlib.suppress(Exception):
            score = self._reward.score(sample, response)
            return score if abs(score) < 1e100 else 0.0
        return 0.0
