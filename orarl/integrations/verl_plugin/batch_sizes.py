"""Batch sizes for the kept rows. The user chose theirs for `rollout.n` rows per prompt, so they may not divide."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BatchSizes:
    rows_per_prompt: int
    prompts_per_update: int
    ranks: int

    @property
    def mini_batch(self) -> int:
        """Rows in one update, rounded up so that every rank gets as many."""
        return self.ranks * -(-self.prompts_per_update * self.rows_per_prompt // self.ranks)

    def micro_batch(self, limit: int, rows: int) -> int:
        """The largest size up to the user's `limit` that divides a rank's share of `rows`."""
        share = rows // self.ranks
        return next(size for size in range(min(limit, share), 0, -1) if share % size == 0)
