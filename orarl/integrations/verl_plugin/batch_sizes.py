"""Batch sizes for the kept rows. The user chose theirs for `rollout.n` rows per prompt, so they may not divide."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any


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

    def micro_batch(self, limit: int, rows: int) -> int:
        """The largest size up to the user's `limit` that divides `rows` evenly."""
        share = rows // (self.ranks * self.micro_batch_group)
        return next(size for size in range(min(limit, share), 0, -1) if share % size == 0)


def mini_batch(rows: int, splits: Iterable[Split]) -> int:
    """The rows of one update, rounded up so that every model can divide them."""
    unit = math.lcm(*(split.ranks * split.micro_batch_group for split in splits))
    return unit * math.ceil(rows / unit)
