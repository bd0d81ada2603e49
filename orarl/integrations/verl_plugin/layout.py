"""Which rank computes which row. The user chose their batch sizes for `rollout.n` rows per prompt, so they may not
divide the kept rows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from verl.utils.seqlen_balancing import calculate_workload, get_seqlen_balanced_partitions, log_seqlen_unbalance

from orarl.algorithm.groups import Flags, Ints


@dataclass(frozen=True)
class Split:
    """How one model, the actor or the reference, divides a batch."""

    ranks: int  # data-parallel ones
    micro_batch_group: int = 1  # a rank's micro-batches must number a multiple of this

    @classmethod
    def of_role(cls, role_config: Mapping[str, Any], ranks: int) -> "Split":
        """Only Megatron's virtual pipeline runs micro-batches in groups, by default as large as the pipeline."""
        megatron = role_config.get("megatron") or {}
        if (megatron.get("virtual_pipeline_model_parallel_size") or 1) == 1:
            return cls(ranks)
        group = megatron["override_transformer_config"].get("microbatch_group_size_per_vp_stage")
        return cls(ranks, group or megatron["pipeline_model_parallel_size"])

    def padded(self, rows: int) -> int:
        """`rows`, rounded up until the model can divide them."""
        unit = self.ranks * self.micro_batch_group
        return unit * math.ceil(rows / unit)

    def micro_batch(self, limit: int, rows: int) -> int:
        """The largest size up to the user's `limit` that divides `rows` evenly."""
        share = rows // (self.ranks * self.micro_batch_group)
        return next(size for size in range(min(limit, share), 0, -1) if share % size == 0)


@dataclass(frozen=True, eq=False)
class Layout:
    """One call to the workers. verl gives each rank an equal slice of `rows`, and cuts that into the updates."""

    rows: Ints
    is_padding: Flags  # true on a second copy of a row, whose tokens must be masked
    update_size: int
    metrics: dict[str, float]


def lay_out(updates: Sequence[Ints], lengths: Ints, split: Split, balance: bool) -> Layout:
    """Pad each update to one size and deal it to the ranks, so that it holds the same rows on any number of them.

    Two updates on two ranks, with * for padding:

        updates   [0 1 2] [3 4 5]
        rows      0 1  3 4 | 2 0*  5 3*

    Padding copies the update's shortest row, so that it has every field and takes every path of a real one.
    """
    size = split.padded(max(map(len, updates)))
    rows = np.array([[*update, *[update[lengths[update].argmin()]] * (size - len(update))] for update in updates])
    is_padding = np.arange(size) >= np.array([[len(update)] for update in updates])

    places = np.arange(rows.size).reshape(len(updates), split.ranks, -1)
    if balance:
        for number, update in enumerate(rows):
            work = calculate_workload(torch.as_tensor(lengths[update])).tolist()
            places[number] = number * size + np.array(get_seqlen_balanced_partitions(work, split.ranks, True))
    shares = places.swapaxes(0, 1).reshape(split.ranks, -1)

    tokens = np.where(is_padding, 0, lengths[rows]).ravel()
    metrics = log_seqlen_unbalance(tokens.tolist(), shares.tolist(), prefix="global_seqlen")
    return Layout(rows.ravel()[shares.ravel()], is_padding.ravel()[shares.ravel()], size, metrics)
