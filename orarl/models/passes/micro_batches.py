"""Micro-batches of whole groups, which are measured by the memory that they take and not by their rows."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence

from orarl.models.passes.footprint import Footprint
from orarl.models.passes.packing import TokenRow, find_firsts

Rows = list[int]

_MOST_REPEATED = 1.5  # If cutting the groups multiplies the computed tokens by more than this, the user is told.


def tokens_of_micro_batch(rows: Sequence[TokenRow], size: int) -> int:
    """Return the tokens in `size` rows of which one is the longest, because the plain path must hold as many."""
    lengths = [len(row.prompt) + len(row.response) for row in rows]
    return max(lengths) + round((size - 1) * sum(lengths) / len(lengths))


class MicroBatcher:
    def __init__(
        self, rows: Sequence[TokenRow], budget: int, footprint: Footprint, update: Footprint | None = None
    ) -> None:
        """`budget` is in tokens of the plain path. Only a lone group may compute more, where its footprint allows.

        For a pass without a gradient, `update` is the footprint of training the same model on the same device. Training
        must hold the longest row, so a lone group may take that much memory without raising the step's peak.
        """
        self._rows = rows
        self._firsts = find_firsts(rows)
        spare = 0 if update is None else tokens_of_micro_batch(rows, 1) * update.peak / footprint.peak
        self._most_for_a_group, self._footprint = max(budget, spare), footprint
        groups: dict[int, Rows] = {}
        for number, first in enumerate(self._firsts):
            groups.setdefault(first.prompt, []).append(number)
        pieces = [piece for group in groups.values() for piece in self._cut(group)]
        self.repeats = sum(map(self.tokens, pieces)) / sum(map(self.tokens, groups.values()))
        self._groups = list(groups.values())

        self.batches: list[Rows] = []
        room: list[float] = []
        for piece in sorted(pieces, key=self.tokens, reverse=True):
            size = max(self.tokens(piece), self._memory(piece))
            place = next((number for number, left in enumerate(room) if size <= left), len(room))
            if place == len(room):
                self.batches.append([])
                room.append(budget)
            self.batches[place] += piece
            room[place] -= size

    @property
    def budget_of_whole_groups(self) -> int:
        return math.ceil(max(map(self._memory, self._groups)))

    @property
    def loses_the_gain(self) -> bool:
        """Whether so many groups were cut, with each piece computing the prompt again, that the user should know."""
        return self.repeats > _MOST_REPEATED

    def spread(self, count: int) -> list[Rows]:
        """Return `count` micro-batches, because all ranks must run as many. A group is cut only as a last resort.

        For example, with groups a and b, `[a a b b]` becomes `[a a] [b b]` for 2, and `[a a] [b] [b]` for 3.
        """
        batches = list(self.batches)
        while len(batches) < count:
            batch = max(batches, key=lambda batch: (bool(self._bounds(batch)), len(batch) > 1, self.tokens(batch)))
            cut = min(self._bounds(batch) or [len(batch) // 2], key=lambda place: abs(2 * place - len(batch)))
            batches.remove(batch)
            batches += batch[:cut], batch[cut:]
        return sorted(batches, key=self.tokens, reverse=True)  # ranks wait for each other at every layer

    def tokens(self, rows: Rows) -> int:
        """Return the number of tokens that are computed for these rows."""
        prompts = {self._firsts[row].prompt for row in rows}
        responses = {self._firsts[row].response for row in rows}
        return sum(len(self._rows[n].prompt) for n in prompts) + sum(len(self._rows[n].response) for n in responses)

    def _memory(self, rows: Rows) -> float:
        responses = Counter(prompt for prompt, _ in {self._firsts[row] for row in rows})
        borrowed = [len(self._rows[prompt].prompt) for prompt, count in responses.items() for _ in range(count - 1)]
        return self._footprint.tokens(self.tokens(rows), sum(len(self._rows[row].response) for row in rows), borrowed)

    def _cut(self, group: Rows) -> list[Rows]:
        pieces: list[Rows] = []
        for row in sorted(group, key=lambda row: self._firsts[row].response):  # a repeat follows its first
            if pieces and self._memory([*pieces[-1], row]) <= self._most_for_a_group:
                pieces[-1].append(row)
            else:
                pieces.append([row])
        return pieces

    def _bounds(self, batch: Rows) -> list[int]:
        prompts = [self._firsts[row].prompt for row in batch]
        return [place for place in range(1, len(batch)) if prompts[place] != prompts[place - 1]]


def describe_cut_groups(batcher: MicroBatcher, key: str, budget_of: Callable[[int], int] | None = None) -> str:
    """Tell the user which value of the setting `key` keeps the groups whole.

    If the setting counts rows and not tokens, `budget_of` turns it into the batcher's budget.
    """
    needed = batcher.budget_of_whole_groups
    value = needed if budget_of is None else next(size for size in itertools.count(1) if budget_of(size) >= needed)
    return (
        f"a group does not fit in one micro-batch, so shared_prompt computes {batcher.repeats:.1f} times the tokens "
        f"that it could. If the memory allows, set {key}={value}."
    )
