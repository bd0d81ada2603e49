"""Chooses the writer that turns a data source's annotations into responses.

There are three writers: one of our tasks, the format of a host's own reward function, and the annotation as it stands.
A name such as `video_qa` does not show which of them a user's reward function expects. The function is therefore tried
on our task's text and on the text that the sample would get otherwise. For the annotation `B`:

    the function              `<answer>B</answer>`   `B`   calls our compute_score   the oracle is
    wraps ours                 1                      0    yes                       our task's text
    compares with `B`          0                      1    no                        the annotation
    looks for `B` anywhere     1                      1    no                        the annotation
    wraps ours, or takes `B`   1                      1    yes                       our task's text
"""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from orarl.oracles.finding import OracleText
from orarl.oracles.oracle import Oracle
from orarl.oracles.trials import MOST_TRIALS, Trials
from orarl.rewards.easyr1_reward import EasyR1RewardFunction
from orarl.rewards.stock_formats import find_solution
from orarl.samples.sample import Sample, ground_truth, is_prepared, question_text, written_answer
from orarl.tasks import answer_formats, math, registry
from orarl.tasks.formats import END_THINK
from orarl.tasks.maths.conclusions import why_wrong

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Choice:
    writing_task: str | None  # the task of ours that writes the oracle
    scoring_task: str | None  # the task of ours with which the reward function scores
    evidence: str = ""  # what a trial showed; empty if no trial was needed, or if neither text was usable


class Writers:
    def __init__(self, trials: Trials) -> None:
        self._score = trials.score
        self._reward_function = reward_function = trials.reward_function
        self._is_under_verl = not isinstance(reward_function, EasyR1RewardFunction)
        self._settled: dict[tuple[str, str], _Choice] = {}  # by data source and task
        self._trials = Counter[tuple[str, str]]()
        self._logged: dict[tuple[str, str | None], str] = {}  # by data source and writing task

    def write(self, sample: Sample) -> OracleText:
        """Return the sample's annotation as a response, and log the choice that a trial made for its data source."""
        source = str(sample.get("data_source"))
        choice = self._choose(sample)
        if choice.evidence and (source, choice.writing_task) not in self._logged:
            writer = f"by orarl's task {choice.writing_task}" if choice.writing_task else "without orarl's tasks"
            sentence = f"The oracles of {source} are written {writer}: the reward function {choice.evidence}."
            self._logged[source, choice.writing_task] = sentence
            logger.info("orarl: %s", sentence)
        if choice.writing_task is None:
            return self._write_without_task(sample)
        return self._write_with_task(sample, choice.writing_task)

    def write_bare(self, sample: Sample) -> OracleText:
        """Return the annotation without any task's form, and without any worked solution."""
        stock = self._reward_function.stock_format(sample)
        if stock is None:
            return OracleText(written_answer(sample), "the ground truth")
        origin = f"the writer for {sample['data_source']}"
        return OracleText(stock.finish(sample, ""), origin, final=stock.write_final(sample))

    def describe(self) -> list[str]:
        """Return the sentences that `write` has logged."""
        return list(self._logged.values())

    def find_writing_task(self, sample: Sample) -> str | None:
        return self._choose(sample).writing_task

    def find_scoring_task(self, sample: Sample) -> str | None:
        """Return the name of the built-in or registered task with which the reward function scores this sample."""
        return self._choose(sample).scoring_task

    def is_maths(self, sample: Sample) -> bool:
        """Return whether the sample belongs to our maths task or to one of a host's maths data sets.

        The column `ability` is no evidence, because scripts that were copied from verl's keep its value `math`.
        """
        source = str(sample.get("data_source"))
        task = registry.find_family(source, sample.get("extra_info") or {})
        return task == "math" or source.startswith("numina_") or self._reward_function.stock_format(sample) is not None

    def _choose(self, sample: Sample) -> _Choice:
        source = str(sample.get("data_source"))
        task = registry.find_family(source, sample.get("extra_info") or {})
        if task is None or is_prepared(sample) or self._reward_function.is_ours(sample):
            return _Choice(task, task)
        if self._is_under_verl and self._reward_function.stock_format(sample) is not None:
            return _Choice(None, None)  # `math` also names one of verl's data sets
        if self._is_under_verl and source in registry.users_tasks():
            return _Choice(task, task)
        return self._settled.get((source, task)) or self._try_both_texts(sample, source, task)

    def _try_both_texts(self, sample: Sample, source: str, task: str) -> _Choice:
        """Choose for this sample, and for the rest of its data source if the sample is conclusive."""
        texts = self._write_with_task(sample, task), self._write_without_task(sample)
        calls_before = registry.score_calls
        ours, other = self._score(sample, texts)
        calls_ours = registry.score_calls > calls_before
        # Under verl, `temporal_grounding` means our task unless the function prefers the annotation as it stands.
        ours_by_default = calls_ours or (self._is_under_verl and source == "temporal_grounding")
        # A host's format is written from the sample's solution, so its low score may only show a wrong solution.
        can_compare = bool(ours.source.text) and self._reward_function.stock_format(sample) is None
        scores_differ = can_compare and ours.rank != other.rank
        ours_wins = ours.rank > other.rank if scores_differ else ours_by_default

        writing_task = task if ours_wins else None
        scoring_task = task if calls_ours or (ours_wins and ours_by_default) else None
        winner = ours if ours_wins else other
        if winner.fault is not None or winner.score is None:
            return _Choice(writing_task, scoring_task)
        evidence = f"gives {_describe_score(ours)} to that task's text and {_describe_score(other)} to the plain text"
        evidence += ", and it calls orarl.compute_score" if calls_ours else ", and it does not call orarl.compute_score"
        choice = _Choice(writing_task, scoring_task, evidence)
        self._trials[source, task] += 1
        if scores_differ or calls_ours or self._trials[source, task] == MOST_TRIALS:
            self._settled[source, task] = choice
        return choice

    def _write_with_task(self, sample: Sample, name: str) -> OracleText:
        task = registry.TASKS[name]
        source, extra_info = sample.get("data_source"), sample.get("extra_info") or {}
        try:
            annotation = registry.read_truth(task, ground_truth(sample), extra_info, source)
            text = registry.write_oracle(task, annotation, extra_info)
        except ValueError as error:
            return OracleText("", f"the annotation is unusable: {error}")
        # A task may respell its annotation in any way. Only a maths annotation can bring working with it.
        is_bare = name != "math" and END_THINK not in text
        left_out = annotation.left_out if isinstance(annotation, math.Solution) else ""
        final = ""
        if isinstance(annotation, math.Solution) and (own := registry.find_answer_format(task, extra_info)):
            final = own.replace(answer_formats.SLOT, annotation.answer)
            is_bare = text == final
        return OracleText(text, f"the writer for {source}", is_bare, final, left_out=left_out)

    def _write_without_task(self, sample: Sample) -> OracleText:
        bare, stock = self.write_bare(sample), self._reward_function.stock_format(sample)
        if stock is None or not (solution := find_solution(sample)):
            return bare
        text = stock.finish(sample, solution)
        if text != solution and (reason := why_wrong(solution, written_answer(sample), question_text(sample))):
            return replace(bare, left_out=reason)
        return replace(bare, text=text)


def first_of_each_source(table: Any, size: int) -> Iterator[int]:
    """Yield the positions of the first samples of each data source, as many as a choice may need.

    `table` holds the `size` samples as a `datasets.Dataset`. Without it or its `data_source`, they are one source.
    """
    sources = [None] * size
    if "data_source" in getattr(table, "column_names", ()):
        sources = table.select_columns("data_source")[:size]["data_source"]
    seen = Counter[str]()
    for position, source in enumerate(map(str, sources)):
        seen[source] += 1
        if seen[source] <= MOST_TRIALS:
            yield position


def _describe_score(oracle: Oracle) -> str:
    return "no score" if oracle.score is None else f"{oracle.score:g}"
