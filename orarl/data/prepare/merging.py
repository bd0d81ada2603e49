"""Joins the annotations of records that ask the same question, where the task takes any of several answers."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from orarl.data.prepare.selection import Fate, Selection
from orarl.tasks.registry import TASKS
from orarl.tasks.task import Task

MOST_TARGETS = 100  # Further annotations of one prompt are left out as duplicates.


class Merged:
    """A sentence with two spans on two lines becomes one sample with two windows, and likewise for two boxes."""

    def __init__(self, batches: Iterable[pa.RecordBatch], selection: Selection, sources: Sequence[int]) -> None:
        """`batches` hold all samples in order, and `sources` has each one's source. Only one source's records join."""
        source, first = np.asarray(sources), selection.first
        is_kept = np.isin(selection.fates[first], (Fate.TRAIN, Fate.HELD_OUT))
        is_involved = selection.disagrees & is_kept & (source == source[first])
        is_involved[first[is_involved]] = True
        self.absorbed: set[int] = set()  # the samples whose annotations went into an earlier one
        self._truths: dict[int, str] = {}  # by that earlier sample
        start = 0
        for batch in batches if is_involved.any() else ():
            rows = np.flatnonzero(is_involved[start : start + len(batch)])
            samples = batch.select(["data_source", "reward_model"]).take(rows).to_pylist()
            for index, sample in zip((start + rows).tolist(), samples, strict=True):
                truth = sample["reward_model"]["ground_truth"]
                self._add(index, int(first[index]), TASKS[sample["data_source"]], truth)
            start += len(batch)

    def apply(self, batch: pa.RecordBatch, start: int) -> pa.RecordBatch:
        """Return the batch, whose first sample has the index `start`, with the joined annotations."""
        if not self.absorbed:
            return batch
        truths = batch["reward_model"].to_pylist()
        for index, truth in enumerate(truths, start):
            truth["ground_truth"] = self._truths.get(index, truth["ground_truth"])
        columns = {name: truths if name == "reward_model" else batch[name] for name in batch.schema.names}
        return pa.RecordBatch.from_pydict(columns, batch.schema)

    def _add(self, index: int, first: int, task: Task, truth: str) -> None:
        if task.merge is None or task.store is None:
            return
        known = task.parse(self._truths.setdefault(first, truth), {})
        if len(known) < MOST_TARGETS and (joined := task.merge(known, task.parse(truth, {}))) != known:
            self._truths[first] = task.store(joined)
            self.absorbed.add(index)
