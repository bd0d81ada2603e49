"""Samples a step in rounds under RayPPOTrainer, whose own call returns only when the whole batch has ended."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import ray
from verl import DataProto

from orarl.integrations.verl_plugin.switch import GROUP_COLUMN
from orarl.training.rounds import UNSCORED, Rounds


class Round(NamedTuple):
    group: int
    rollouts: DataProto


def choose_worker(workers: Sequence[Any], group: int, groups: int) -> Any:
    """Return the agent loop worker to which verl would send this group's rollouts."""
    return workers[group * len(workers) // groups]


def sample_in_rounds(manager: Any, first_rounds: DataProto, rounds: Rounds) -> tuple[DataProto, list[Round]]:
    """Return the first rounds as verl's manager would, and the further rounds in the order of their groups.

    `first_rounds` has `rounds.size` adjacent rows for each prompt. Each round of each group is a call of its own.
    """
    groups = len(first_rounds) // rounds.size
    first_rounds.non_tensor_batch.setdefault("priority", np.arange(len(first_rounds)))
    ended: list[list[DataProto]] = [[] for _ in range(groups)]
    running: dict[Any, int] = {}

    def begin(group: int) -> None:
        rows = first_rounds.select_idxs(np.arange(rounds.size) + group * rounds.size)
        if earlier := len(ended[group]):
            changes = {"sessions": rounds.size, "oracle_turns": [], "earlier_rounds": earlier}
            without_oracle = rows.non_tensor_batch[GROUP_COLUMN][0] | changes
            rows.non_tensor_batch[GROUP_COLUMN] = np.array([without_oracle] * rounds.size, dtype=object)
            rows.non_tensor_batch["priority"] += earlier * len(first_rounds)  # It may serve as a request's id.
        running[choose_worker(manager.agent_loop_workers, group, groups).generate_sequences.remote(rows)] = group

    for group in range(groups):
        begin(group)
    while running:
        [call], _ = ray.wait(list(running))
        group, output = running.pop(call), ray.get(call)
        ended[group].append(output)
        is_scored = "rm_scores" in output.batch
        rounds.end(group, output.batch["rm_scores"].sum(-1).tolist() if is_scored else [UNSCORED] * len(output))
        for granted in rounds.begin_next():
            begin(granted)

    timings = [[output.meta_info.pop("metrics") for output in outputs] for outputs in ended]
    first = DataProto.concat([outputs[0] for outputs in ended])
    first.meta_info["timing"] = manager._performance_metrics([of_group[0] for of_group in timings], first)
    return first, [Round(group, output) for group, outputs in enumerate(ended) for output in outputs[1:]]


def add_rounds(batch: DataProto, further: Sequence[Round], size: int) -> None:
    """Append the further rounds to verl's batch of the first ones, each with the data's columns of its prompt."""
    parts = [batch]
    for group, rollouts in further:
        rows = batch.select_idxs([group * size] * len(rollouts))
        rows.batch.update(rollouts.batch)
        rows.non_tensor_batch |= {k: v for k, v in rollouts.non_tensor_batch.items() if k in rows.non_tensor_batch}
        parts.append(rows)
    joined = DataProto.concat([DataProto(part.batch, part.non_tensor_batch) for part in parts])
    batch.batch, batch.non_tensor_batch = joined.batch, joined.non_tensor_batch
