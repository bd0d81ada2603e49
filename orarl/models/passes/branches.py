"""Which tokens of a packed sequence see which.

A prompt and its first response are one causal sequence. Each further response is a *branch*: a causal sequence of its
own, whose tokens also see the whole prompt.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Spans(NamedTuple):
    """Sequences laid end to end, for one call of a kernel."""

    queries: list[int]  # the number of queries in each sequence
    keys: list[int]
    bounds: tuple[Tensor, Tensor]  # the running totals of both, from 0
    is_causal: bool


class Ragged(NamedTuple):
    own: Spans  # every token, with the keys of its own sequence
    borrowed: Spans  # each group's branches together, with the keys of its prompt
    branches: Tensor  # where the queries of `borrowed` are in the pack
    prompts: Tensor  # where its keys are


class Branches:
    """The sequences of a pack. This is no dataclass, because FSDP would copy one at every layer.

    For example, the group `(3, [2, 1])` has a prompt of 3 tokens and responses of 2 and 1. Its `sequences` are `(0, 5)`
    and `(3, 1)`: the second one borrows the prompt's 3 keys and has 1 token of its own.
    """

    def __init__(self, groups: Sequence[tuple[int, Sequence[int]]]) -> None:
        """`groups` holds each prompt's length and those of its responses, in the order of the pack."""
        self._groups = groups
        self.sequences: list[tuple[int, int]] = []
        for prompt, (first, *others) in groups:
            self.sequences += [(0, prompt + first), *((prompt, size) for size in others if size)]
        self._ragged: Ragged | None = None

    def ragged(self, device: torch.device) -> Ragged:
        if self._ragged is None:
            branches, prompts = [], []
            start = 0
            for prompt, sizes in self._groups:
                end = start + prompt + sum(sizes)
                if any(sizes[1:]):
                    branches.append(torch.arange(start + prompt + sizes[0], end))
                    prompts.append(torch.arange(start, start + prompt))
                start = end
            own = [size for _, size in self.sequences]
            self._ragged = Ragged(
                _spans(own, own, device, is_causal=True),
                _spans(list(map(len, branches)), list(map(len, prompts)), device, is_causal=False),
                *(torch.cat([torch.arange(0), *places]).to(device) for places in (branches, prompts)),
            )
        return self._ragged


def _spans(queries: list[int], keys: list[int], device: torch.device, is_causal: bool) -> Spans:
    first, second = (torch.tensor([0, *itertools.accumulate(sizes)]).int().to(device) for sizes in (queries, keys))
    return Spans(queries, keys, (first, second), is_causal)
