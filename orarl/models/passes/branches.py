"""Which tokens of a packed sequence see which.

A prompt and its first response are one causal sequence. Each further response is a *branch*: a causal sequence of its
own, whose tokens also see the whole prompt. Under a sliding window, a token sees only the last few of those.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Spans(NamedTuple):
    """Sequences laid end to end, for one call of a kernel."""

    queries: list[int]  # the number of queries in each sequence
    keys: list[int]
    bounds: tuple[Tensor, Tensor]  # the running totals of both, from 0
    is_causal: bool  # If so, the last query of a sequence stands at its last key.
    window: int | None = None  # the number of keys that a causal query sees, with its own


class Ragged(NamedTuple):
    own: Spans  # every token, with the keys of its own sequence
    borrowed: Spans  # each group's branches together, with the keys of its prompt
    branches: Tensor  # where the queries of `borrowed` are in the pack
    prompts: Tensor  # where its keys are
    # Under a window, `own` alone serves: a branch's keys follow the end of its prompt's. These are their places.
    windowed_keys: Tensor | None = None


class Branches:
    """The sequences of a pack. This is no dataclass, because FSDP would copy one at every layer.

    For example, the group `(3, [2, 1])` has a prompt of 3 tokens and responses of 2 and 1. Its `sequences` are `(0, 5)`
    and `(3, 1)`: the second one borrows the prompt's 3 keys and has 1 token of its own.
    """

    def __init__(self, groups: Sequence[tuple[int, Sequence[int]]]) -> None:
        """`groups` holds each prompt's length and those of its responses, in the order of the pack."""
        self.groups = groups
        self.parts = [size for prompt, sizes in groups for size in (prompt, *sizes)]
        self.sequences: list[tuple[int, int]] = []
        for prompt, (first, *others) in groups:
            self.sequences += [(0, prompt + first), *((prompt, size) for size in others if size)]
        self._longest = max(map(sum, self.sequences))
        self._ragged: dict[int | None, Ragged] = {}

    def find_window(self, window: int | None) -> int | None:
        """Return a layer's sliding window, or None if it hides nothing in this pack."""
        return window if window and window < self._longest else None

    @property
    def window_of_one_call(self) -> int | None:
        """Return a window that hides nothing, if copying the prompts' keys for one call costs less than two calls.

        Joining two calls moves about three times as many bytes for each token of a branch as copying does for each
        key, even in a model with as many heads for keys as for queries. The margin also bounds the copies' memory.
        """
        in_branches = sum(size for borrowed, size in self.sequences if borrowed)
        return self._longest + 1 if sum(map(sum, self.sequences)) <= 2 * in_branches else None

    def ragged(self, device: torch.device, window: int | None = None) -> Ragged:
        if window not in self._ragged:
            self._ragged[window] = self._in_two_parts(device) if window is None else self._windowed(device, window)
        return self._ragged[window]

    def _in_two_parts(self, device: torch.device) -> Ragged:
        branches, prompts = [], []
        start = 0
        for prompt, sizes in self.groups:
            end = start + prompt + sum(sizes)
            if any(sizes[1:]):
                branches.append(torch.arange(start + prompt + sizes[0], end))
                prompts.append(torch.arange(start, start + prompt))
            start = end
        own = [size for _, size in self.sequences]
        return Ragged(
            _spans(own, own, device, is_causal=True),
            _spans(list(map(len, branches)), list(map(len, prompts)), device, is_causal=False),
            *(torch.cat([torch.arange(0), *places]).to(device) for places in (branches, prompts)),
        )

    def _windowed(self, device: torch.device, window: int) -> Ragged:
        keys = []
        start = trunk = 0
        for borrowed, size in self.sequences:
            trunk = trunk if borrowed else start
            lead_in = torch.arange(trunk + max(borrowed - window + 1, 0), trunk + borrowed)
            keys.append(torch.cat([lead_in, torch.arange(start, start + size)]))
            start += size
        own = _spans([size for _, size in self.sequences], list(map(len, keys)), device, is_causal=True)
        nowhere = torch.arange(0, device=device)
        nothing = _spans([], [], device, is_causal=False)
        return Ragged(own._replace(window=window), nothing, nowhere, nowhere, torch.cat(keys).to(device))


def find_blocks(queries: int, keys: int, window: int | None, rows: int) -> Iterator[tuple[slice, slice, Tensor]]:
    """Cut a causal sequence into blocks of queries. Yield each, the keys that it reaches, and which of those it sees.

    The last query stands at the last key. No mask is larger than a block, so none is square in a long sequence.
    """
    for start in range(0, queries, rows):
        stop = min(start + rows, queries)
        first, last = keys - queries + start, keys - queries + stop
        earliest = max(first - window + 1, 0) if window else 0
        sees = torch.ones(stop - start, last - earliest, dtype=torch.bool).tril(first - earliest)
        yield slice(start, stop), slice(earliest, last), sees.triu(first - earliest - window + 1) if window else sees


def _spans(queries: list[int], keys: list[int], device: torch.device, is_causal: bool) -> Spans:
    first, second = (torch.tensor([0, *itertools.accumulate(sizes)]).int().to(device) for sizes in (queries, keys))
    return Spans(queries, keys, (first, second), is_causal)
