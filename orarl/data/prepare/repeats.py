"""Compares the annotations of records that have the same prompt, and joins them where any of several is right."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from orarl.data.prepare.own_reward import unpack
from orarl.data.prepare.selection import Candidates
from orarl.data.samples import Judge, ground_truth
from orarl.data.schema import is_prepared
from orarl.tasks.registry import TASKS, read_truth
from orarl.tasks.task import AGREEING_OVERLAP, FULL_SCORE

MOST_TARGETS = 100  # Further annotations of one prompt are left out as duplicates.


class Repeats:
    """A sentence with two spans on two lines becomes one sample with two windows. With two labels it has a conflict."""

    def __init__(self, batches: Iterable[pa.RecordBatch], samples: Candidates, judge: Judge | None) -> None:
        _, firsts, prompts = np.unique(np.frombuffer(samples.identities, "V16"), return_index=True, return_inverse=True)
        self.first = firsts[prompts]  # for each sample, the index of the first one with the same prompt
        self.conflicts: dict[int, tuple[Any, Any]] = {}  # two annotations that disagree, by that first sample
        self.truths: dict[int, str] = {}  # the joined annotations, by that first sample
        self.absorbed: set[int] = set()  # the samples whose annotations were joined to it
        annotations = np.frombuffer(samples.annotations, np.uint64)
        is_involved = annotations != annotations[self.first]
        is_involved[self.first[is_involved]] = True
        earliest, start = dict[int, Any](), 0
        for batch in batches if is_involved.any() else ():
            rows = np.flatnonzero(is_involved[start : start + len(batch)])
            involved = batch.drop_columns("images").take(rows).to_pylist()
            for index, sample in zip((start + rows).tolist(), map(unpack, involved), strict=True):
                known = earliest.setdefault(first := int(self.first[index]), sample)
                may_join = samples.sources[index] == samples.sources[first]
                if known is not sample and not self._agree(index, known, sample, may_join, judge):
                    self.conflicts.setdefault(first, (ground_truth(known), ground_truth(sample)))
            start += len(batch)

    def _agree(self, index: int, known: Any, other: Any, may_join: bool, judge: Judge | None) -> bool:
        if judge is not None and not is_prepared(known):
            return judge.takes_oracle_of(known, other) or judge.takes_oracle_of(other, known)
        task, first = TASKS[known["data_source"]], int(self.first[index])
        one, two = (read_truth(task, ground_truth(s), s["extra_info"], s["data_source"]) for s in (known, other))
        if task.merge is None or task.store is None:
            least = FULL_SCORE if task.coordinates is None else AGREEING_OVERLAP
            return task.score(task.oracle(two), one) >= least or task.score(task.oracle(one), two) >= least
        one = task.parse(self.truths[first], {}) if first in self.truths else one
        if may_join and len(one) < MOST_TARGETS and (joined := task.merge(one, two)) != one:
            self.truths[first] = task.store(joined)
            self.absorbed.add(index)
        return True
