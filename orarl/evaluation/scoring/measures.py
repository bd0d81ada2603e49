"""Turns predictions into each task's metrics, with bootstrap intervals."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import scipy.stats

from orarl.data.samples import Sample, ground_truth
from orarl.data.tally import Tally
from orarl.errors import MissingExtra, OraRLError, excerpt, suggest
from orarl.evaluation.scoring.predictions import IN_THINK_BLOCK, Prediction
from orarl.oracles.trials import Trials
from orarl.oracles.writers import Writers
from orarl.rewards.reward_function import RewardFunction
from orarl.rewards.stock_formats import find_stock_format
from orarl.tasks import lenient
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

REWARD, UNUSABLE = "reward", "unusable_annotations"
LENIENT = "lenient_"  # starts the name of each metric under the lenient reading
RESAMPLES, CONFIDENCE = 2000, 0.95


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float
    rows: int


class Measures:
    def __init__(self, reward: RewardFunction, is_lenient: bool = False) -> None:
        self._reward = reward
        self._is_lenient = is_lenient
        self._values: dict[str, dict[str, array[float]]] = defaultdict(lambda: defaultdict(lambda: array("d")))
        self._writers = Writers(Trials(reward))
        self.unusable = Tally()  # by task

    def add(self, predictions: Iterable[Prediction]) -> None:
        for prediction in predictions:
            try:
                task, values = self._measure(prediction)
            except (OraRLError, MissingExtra):
                raise
            except Exception as error:  # the user's function may raise anything
                raise OraRLError(f"{prediction.where}: scoring it raised {excerpt(error)}.") from error
            if not all(map(math.isfinite, values.values())):
                raise OraRLError(f"{prediction.where}: its score is {values[REWARD]}.")
            columns = self._values[task]
            for name, value in values.items():
                columns[name].append(value)

    def estimate(self) -> dict[str, dict[str, Estimate]]:
        """Estimate each task's metrics. An unusable annotation scores 0 in all of them, as it does in training."""
        results = {}
        for task, measured in sorted(self._values.items()):
            zeros = [0.0] * self.unusable.counts[task]
            columns = {name: list(values) for name, values in measured.items()} or {REWARD: []}
            usable = len(columns[REWARD])
            for name in columns.keys() - {VIOLATIONS, LENIENT + VIOLATIONS}:
                columns[name] += zeros
            if zeros:
                columns[UNUSABLE] = [1.0] * len(zeros) + [0.0] * usable
            results[task] = {name: bootstrap(values) for name, values in columns.items()}
        return results

    def _measure(self, prediction: Prediction) -> tuple[str, dict[str, float]]:
        where, sample, response, starts_in_think_block = prediction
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
            return name, {REWARD: self._reward.score(sample, response)}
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
            return task.measure(read, annotation) | {REWARD: self._reward.score(sample, response)}
        score = task.choose_score(self._reward.options.get("close_loopholes", False))  # Scores are as published.
        return task.measure(read, annotation) | {REWARD: float(score(read, annotation))}


def bootstrap(values: list[float]) -> Estimate:
    """Return the mean and its percentile interval. The same values give the same interval, in any order."""
    mean = math.fsum(values) / len(values)
    if min(values) == max(values):  # SciPy refuses a single value.
        return Estimate(mean, mean, mean, len(values))
    low, high = scipy.stats.bootstrap(
        [np.sort(values)],
        np.mean,
        n_resamples=RESAMPLES,
        batch=20,  # Only this many resamples are in memory at once.
        confidence_level=CONFIDENCE,
        method="percentile",
        random_state=np.random.RandomState(0),
    ).confidence_interval
    return Estimate(mean, min(float(low), mean), max(float(high), mean), len(values))
