"""Calls RayPPOTrainer's agent workers directly, for groups of unlike sizes, and for single rows."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import ray
from verl import DataProto

from orarl.algorithm.groups import Ints
from orarl.integrations.verl_plugin.trainer.stage_host import Ended, VerlHost, collate
from orarl.samples.sample import Sample, describe
from orarl.training.rows import unpad_row

logger = logging.getLogger(__name__)


def unbind(batch: DataProto) -> list[Sample]:
    return [{**batch[number].batch, **batch[number].non_tensor_batch} for number in range(len(batch))]


def choose_worker(workers: Sequence[Any], group: int, groups: int) -> Any:
    """Return the worker of a group, whose sessions share their prompt. For equal groups, verl chooses the same."""
    return workers[group * len(workers) // groups]


def sample_whole_groups(manager: Any, rows: DataProto, group_of_row: Ints) -> DataProto:
    """Do what the manager does, which would cut the batch into equal parts, and so through groups."""
    workers = manager.agent_loop_workers
    rows.non_tensor_batch.setdefault("priority", np.arange(len(rows)))
    of_row = np.array([choose_worker(range(len(workers)), group, group_of_row[-1] + 1) for group in group_of_row])
    calls = [
        workers[n].generate_sequences.remote(rows.select_idxs(np.flatnonzero(of_row == n))) for n in np.unique(of_row)
    ]
    outputs = ray.get(calls)
    timings = [output.meta_info.pop("metrics") for output in outputs]
    joined = DataProto.concat(outputs)
    joined.meta_info["timing"] = manager._performance_metrics(timings, joined)
    return joined


def append_rows(batch: DataProto, outputs: Mapping[int, DataProto]) -> DataProto:
    """Return the batch and then the outputs. Each has the data's columns of the row that its key names."""
    parts = [batch]
    for number, output in outputs.items():
        row = batch.select_idxs([number])
        row.batch.update(output.batch)
        row.non_tensor_batch |= {k: v for k, v in output.non_tensor_batch.items() if k in row.non_tensor_batch}
        parts.append(row)
    return DataProto.concat([DataProto(part.batch, part.non_tensor_batch) for part in parts])


class LegacyHost(VerlHost):
    _batches: Iterator[Any] | None = None

    def read_next_step(self) -> list[Sample]:
        if self._batches is None or (columns := next(self._batches, None)) is None:
            self._batches = iter(self._trainer.train_dataloader)
            columns = next(self._batches)
        return unbind(DataProto.from_single_dict(columns))

    def hand_over_data(self) -> None:
        """Make verl's loop go on in the data where the stage stopped."""
        loader = self._trainer.train_dataloader
        if self._batches is not None and self.step % len(loader):
            loader.load_state_dict(loader.state_dict())
        elif self._batches is not None:
            next(self._batches, None)  # ends the epoch

    def _run_loops(self, samples: Sequence[Sample]) -> list[Ended | None]:
        """Each row is a call of its own, because a failed row fails its call."""
        workers = self._trainer.async_rollout_manager.agent_loop_workers
        numbered = [{**s, "session_id": 0, "priority": n} for n, s in enumerate(samples)]
        rows = DataProto.from_single_dict(collate(numbered), {"validate": True, "global_steps": self.step})
        rows.non_tensor_batch["global_steps"] = np.full(len(rows), self.step, dtype=object)
        calls = [workers[n % len(workers)].generate_sequences.remote(rows.select_idxs([n])) for n in range(len(rows))]
        outputs = {}
        for number, call in enumerate(calls):
            try:
                outputs[number] = ray.get(call)
            except ray.exceptions.RayTaskError:
                logger.exception("orarl: the agent loop failed on [%s].", describe(samples[number]))
        if outputs and "rm_scores" not in next(iter(outputs.values())).batch:
            self.sleep()  # The reward model shares the sampler's GPUs.
            parts = [DataProto(each.batch, rows.select_idxs([n]).non_tensor_batch) for n, each in outputs.items()]
            scores = self._trainer._compute_reward_colocate(DataProto.concat(parts)).batch["rm_scores"]
            for output, of_row in zip(outputs.values(), scores, strict=True):
                output.batch["rm_scores"] = of_row[None]
        outputs = {number: output for number, output in outputs.items() if output.batch["rm_scores"].isfinite().all()}
        return [_as_ended(outputs[number]) if number in outputs else None for number in range(len(samples))]


def _as_ended(output: DataProto) -> Ended:
    row, media = output.batch[0], output.non_tensor_batch.get("multi_modal_inputs", [None])[0]
    tokens = unpad_row(row, len(row["prompts"]), media)
    return Ended(tokens, row["response_mask"][: len(tokens.response)], row["rm_scores"].sum().item())
