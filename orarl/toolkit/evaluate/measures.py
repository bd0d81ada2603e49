"""Turns predictions into each task's metrics, with their intervals."""

import math
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import scipy.stats

from orarl.errors import MissingExtra, OraRLError, excerpt, suggest
from orarl.oracles.oracle import SCORE_TOLERANCE
from orarl.oracles.trials import Trials
from orarl.oracles.writers import Writers
from orarl.rewards.reward_function import RewardFunction
from orarl.rewards.stock_formats import find_stock_format
from orarl.samples.sample import Sample, ground_truth
from orarl.tasks.formats import assume_open_think_block, drop_open_reasoning
from orarl.tasks.registry import (
    BUILT_IN,
    RECORD,
    TASKS,
    compute_score,
    find_answer_format,
    find_family,
    read_response,
    read_truth,
)
from orarl.tasks.task import VIOLATIONS, Task
from orarl.toolkit.evaluate import lenient
from orarl.toolkit.evaluate.predictions import IN_THINK_BLOCK, Prediction
from orarl.toolkit.tally import Tally

REWARD, UNUSABLE = "reward", "unusable_annotations"
LENIENT = "lenient_"  # starts the name of each metric under the lenient reading
RESAMPLES, CONFIDENCE = 2000, 0.95


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float
    rows: int


class Measures:
    def __init__(self, reward: RewardFunction, is_lenient: bool = False, full_score: float = 1) -> None:
        self._reward, self._is_lenient, self._full_score = reward, is_lenient, full_score
        # Each task's questions, each with the values of its responses. Those of an unusable annotation are empty.
        self._questions: dict[str, list[list[dict[str, float]]]] = defaultdict(list)
        self._writers = Writers(Trials(reward))
        self.unusable = Tally()  # by task

    def add(self, predictions: Iterable[Prediction]) -> None:
        """Add the predictions of one file."""
        numbered: dict[tuple[str, str], list[dict[str, float]]] = {}
        for prediction in predictions:
            try:
                task, values = self._measure(prediction)
            except (OraRLError, MissingExtra):
                raise
            except Exception as error:  # the user's function may raise anything
                raise OraRLError(f"{prediction.where}: scoring it raised {excerpt(error)}.") from error
            if not all(map(math.isfinite, values.values())):
                raise OraRLError(f"{prediction.where}: its score is {values[REWARD]}.")
            responses = [] if prediction.question is None else numbered.setdefault((task, prediction.question), [])
            if not responses:
                self._questions[task].append(responses)
            responses.append(values)

    def estimate(self) -> dict[str, dict[str, Estimate]]:
        """Estimate each task's metrics. An unusable annotation scores 0 in all of them, as it does in training.

        The responses to one question are not independent, so they count as one value, which is their mean.
        """
        results = {}
        for task, questions in sorted(self._questions.items()):
            usable = [responses for responses in questions if responses[0]]
            columns: dict[str, list[float]] = defaultdict(list, {} if usable else {REWARD: []})
            for responses in usable:
                for name, value in self._summarise(responses).items():
                    columns[name].append(value)
            zeros = [0.0] * (len(questions) - len(usable))
            for name in columns.keys() - {VIOLATIONS, LENIENT + VIOLATIONS}:
                columns[name] += zeros
            if zeros:
                columns[UNUSABLE] = [1.0] * len(zeros) + [0.0] * len(usable)
            results[task] = {name: estimate_mean(values) for name, values in columns.items()}
        return results

    def _summarise(self, responses: list[dict[str, float]]) -> dict[str, float]:
        if len(responses) == 1:
            return responses[0]
        names = dict.fromkeys(name for values in responses for name in values)
        means = {name: fmean(values[name] for values in responses if name in values) for name in names}
        core, full = ("acc", 1.0) if "acc" in names else (REWARD, self._full_score)  # verl's validation chooses alike.
        has_passed = any(values.get(core, -math.inf) >= full - SCORE_TOLERANCE for values in responses)
        return means | {f"mean@{len(responses)}": means[core], f"pass@{len(responses)}": float(has_passed)}

    def _measure(self, prediction: Prediction) -> tuple[str, dict[str, float]]:
        where, sample, response, starts_in_think_block, _ = prediction
        name, extra_info = sample["data_source"], sample["extra_info"]
        assume_open_think_block(starts_in_think_block)  # for a function that wraps ours
        if self._reward.function is not None:
            family = self._writers.find_scoring_task(sample)
        else:
            family = find_family(name, extra_info)
            if family is None and find_stock_format(name) is None:
                hint = "For one of your own, add --register or --reward."
                raise OraRLError(f"{where}: no task is named {name!r}. {suggest(name, TASKS)} {hint}")
        if family is None:
            return name, self._call_reward(sample, response, {})
        task = TASKS[family]
        try:
            annotation = read_truth(task, ground_truth(sample), extra_info, name)
        except ValueError as error:
            self.unusable.add(family, f"{where}: {error}")
            return family, {}
        if self._reward.function in (None, compute_score) and task is BUILT_IN.get(family):
            is_open = self._reward.options.get(IN_THINK_BLOCK, starts_in_think_block)
            response = drop_open_reasoning(response, is_open)
        values = self._measure_response(task, annotation, sample, response)
        if self._is_lenient and task is BUILT_IN.get(family):
            respelt = lenient.respell(task, read_response(task, response, extra_info) or response, annotation)
            plain = {**sample, "extra_info": {**extra_info, RECORD: None}}  # `respelt` has the task's own format.
            is_same = respelt == response and find_answer_format(task, extra_info) is None
            read = values if is_same else self._measure_response(task, annotation, plain, respelt)
            values = values | {LENIENT + name: value for name, value in read.items()}
        return family, values

    def _measure_response(self, task: Task, annotation: Any, sample: Sample, response: str) -> dict[str, float]:
        read = read_response(task, response, sample["extra_info"])
        if self._reward.function not in (None, compute_score):
            return self._call_reward(sample, response, task.measure(read, annotation))
        score = task.choose_score(self._reward.options.get("close_loopholes", False))  # Scores are as published.
        return task.measure(read, annotation) | {REWARD: float(score(read, annotation))}

    def _call_reward(self, sample: Sample, response: str, measured: dict[str, float]) -> dict[str, float]:
        """Add the function's score and its further keys. One that has the name of a metric gets a prefix."""
        score, parts = self._reward.score_with_parts(sample, response)
        values = measured | {REWARD: score}
        return values | {f"{REWARD}_{name}" if name in values else name: part for name, part in parts.items()}


def estimate_mean(values: list[float]) -> Estimate:
    """Return the mean and its interval: the exact one of a proportion if all values are 0 or 1, else a bootstrap's."""
    mean = math.fsum(values) / len(values)
    if set(values) <= {0, 1}:
        low, high = scipy.stats.binomtest(round(sum(values)), len(values)).proportion_ci(CONFIDENCE)
        return Estimate(mean, float(low), float(high), len(values))
    if min(values) == max(values):  # SciPy refuses a single value.
        return Estimate(mean, mean, mean, len(values))
    low, high = scipy.stats.bootstrap(
        [np.sort(values)],  # so that their order does not matter
        np.mean,
        n_resamples=RESAMPLES,
        batch=20,  # Only this many resamples are in memory at once.
        confidence_level=CONFIDENCE,
        method="percentile",
        random_state=np.random.RandomState(0),
    ).confidence_interval
    return Estimate(mean, min(float(low), mean), max(float(high), mean), len(values))
