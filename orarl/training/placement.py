"""Decides which rank computes which row.

Users choose their batch sizes for `rollout.n` rows to a prompt, so those sizes may not divide the rows that are kept.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from orarl.algorithm.groups import Flags, Ints
from orarl.training.rows import ScoredRows

_EVEN_COSTS_AT_MOST = 1.03  # an equal number of groups on each rank may slow the slowest rank by this factor
_ATTENTION_DOUBLES_AT = 6 * 4096  # the tokens at which attention costs a 7B model as much as the rest, as verl assumes


class Balancer(Protocol):
    """The module `verl.utils.seqlen_balancing`, which both hosts have."""

    def get_seqlen_balanced_partitions(self, costs: list[int], parts: int, equal_size: bool, /) -> list[list[int]]: ...

    def log_seqlen_unbalance(self, tokens: list[int], parts: list[list[int]], prefix: str, /) -> dict[str, float]: ...


@dataclass(frozen=True)
class Split:
    """How one model, the actor or the reference, divides a batch."""

    ranks: int  # the number of data-parallel ranks
    micro_batch_group: int = 1  # a rank's micro-batches must number a multiple of this

    def padded(self, rows: int) -> int:
        """Round `rows` up until the model can divide them."""
        unit = self.ranks * self.micro_batch_group
        return unit * math.ceil(rows / unit)

    def micro_batch(self, limit: int, rows: int) -> int:
        """Return the largest size up to the user's `limit` that divides `rows` evenly."""
        share = rows // (self.ranks * self.micro_batch_group)
        return next(size for size in range(min(limit, share), 0, -1) if share % size == 0)


@dataclass(frozen=True, eq=False)
class Placement:
    """The rows of one call to the workers. The host gives each rank an equal slice, and cuts that into the updates."""

    rows: Ints
    is_padding: Flags  # true on a second copy of a row, whose tokens must be masked
    update_size: int
    metrics: dict[str, float]


class SharedRows(NamedTuple):
    """The group and the prompt length of each row, for a pass that computes a group's prompt only once."""

    group: Ints
    prompt_length: Ints


class Dealer(NamedTuple):
    """How one of a host's models takes its rows."""

    balancer: Balancer
    split: Split
    balances: bool
    shares_prompts: bool

    def deal(self, rows: ScoredRows, updates: Sequence[Ints]) -> Placement:
        shared = SharedRows(rows.prompt_of_row, rows.prompt_lengths) if self.shares_prompts else None
        return place_rows(self.balancer, updates, rows.lengths, self.split, self.balances, shared)


def place_rows(
    balancer: Balancer,
    updates: Sequence[Ints],
    lengths: Ints,
    split: Split,
    balance: bool,
    shared: SharedRows | None = None,
) -> Placement:
    """Deal each update to the ranks, so that it holds the same rows on any number of them, and pad the shares alike.

    Two updates on two ranks, with * for padding:

        updates   [0 1 2] [3 4 5]
        rows      0 1  3 4 | 2 2*  5 5*

    Padding copies a share's shortest row, so that it has every field and takes every path of a real one.
    """
    size = split.padded(max(map(len, updates))) // split.ranks
    dealt = [
        _deal_rows(balancer, update, lengths, split.ranks, size, balance)
        if shared is None
        else _deal_groups(balancer, update, lengths, split.ranks, shared, balance)
        for update in updates
    ]
    size = max(size, *(len(share) for shares in dealt for share in shares))
    rows, is_padding = np.empty((2, split.ranks, len(updates), size), np.intp)
    for number, (update, shares) in enumerate(zip(updates, dealt, strict=True)):
        for rank, share in enumerate(shares):
            shortest = min(share if len(share) else update, key=lengths.__getitem__)
            rows[rank, number] = [*share, *[shortest] * (size - len(share))]
            is_padding[rank, number] = np.arange(size) >= len(share)

    # verl compares the ranks' tokens with those of the rows in their first order.
    order = np.lexsort((rows.ravel(), is_padding.ravel(), np.indices(rows.shape)[1].ravel()))
    tokens = np.where(is_padding, 0, lengths[rows]).ravel()[order]
    parts = order.argsort().reshape(split.ranks, -1).tolist()
    metrics = balancer.log_seqlen_unbalance(tokens.tolist(), parts, "global_seqlen")
    return Placement(rows.ravel(), is_padding.ravel().astype(bool), size * split.ranks, metrics)


def _deal_rows(balancer: Balancer, update: Ints, lengths: Ints, ranks: int, size: int, balance: bool) -> list[Ints]:
    places = np.arange(ranks * size).reshape(ranks, size)
    if balance:
        padded = np.pad(lengths[update], (0, places.size - len(update)), "minimum")
        places = np.array(balancer.get_seqlen_balanced_partitions(_work(padded).tolist(), ranks, True))
    return [update[share[share < len(update)]] for share in places]


def _deal_groups(
    balancer: Balancer, update: Ints, lengths: Ints, ranks: int, shared: SharedRows, balance: bool
) -> list[Ints]:
    """Keep each group whole unless a rank would get no rows. Prefer equal shares, which need no padding."""
    in_order = update[shared.group[update].argsort(kind="stable")]
    groups = np.split(in_order, np.flatnonzero(np.diff(shared.group[in_order])) + 1)
    while len(groups) < min(ranks, len(update)):
        groups.sort(key=len)
        groups += np.array_split(groups.pop(), 2)
    shares = [share.tolist() for share in np.array_split(np.arange(len(groups)), ranks)]
    if balance and len(groups) > ranks:
        rows, starts = np.concatenate(groups), np.cumsum([0, *map(len, groups[:-1])])
        prompts = _work(shared.prompt_length[rows])
        costs = (prompts[starts] + np.add.reduceat(_work(lengths[rows]) - prompts, starts)).tolist()
        idle = [0] * (-len(costs) % ranks)
        shares = balancer.get_seqlen_balanced_partitions(costs + idle, ranks, True)
        if (slowest := _find_slowest(costs + idle, shares)) > _EVEN_COSTS_AT_MOST * sum(costs) / ranks:
            free = balancer.get_seqlen_balanced_partitions(costs + idle, ranks, False)  # This one is slow.
            shares = shares if slowest <= _EVEN_COSTS_AT_MOST * _find_slowest(costs + idle, free) else free
    return [np.array([row for n in share if n < len(groups) for row in groups[n]], np.intp) for share in shares]


def _find_slowest(costs: list[int], shares: list[list[int]]) -> int:
    return max(sum(costs[number] for number in share) for share in shares)


def _work(lengths: Ints) -> Ints:
    return lengths.astype(np.int64) * (lengths + _ATTENTION_DOUBLES_AT)
