"""Which tokens of a packed sequence see which.

A prompt and its first response are one causal sequence. Each further response is a *branch*: its queries are the last
ones of a causal sequence whose keys are the prompt's and its own.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Ragged(NamedTuple):
    keys: Tensor  # where each sequence's keys are in the pack
    sizes: tuple[Tensor, Tensor, int, int]  # the bounds of the sequences' queries and keys, and the most of each


class Branches:
    """Not a dataclass, which FSDP would copy at every layer."""

    def __init__(self, spans: Sequence[tuple[int, Sequence[int]]]) -> None:
        """Each prompt's length and those of its responses, in the order of the pack."""
        self.sequences: list[tuple[int, int]] = []  # each one's borrowed keys, which a branch has, and own tokens
        for prompt, (first, *others) in spans:
            self.sequences += [(0, prompt + first), *((prompt, size) for size in others if size)]
        self._ragged: Ragged | None = None

    def ragged(self, device: torch.device) -> Ragged:
        if self._ragged is None:
            keys, start, trunk = [], 0, 0
            for borrowed, own in self.sequences:
                trunk = trunk if borrowed else start
                keys += [torch.arange(trunk, trunk + borrowed), torch.arange(start, start + own)]
                start += own
            lengths = [own for _, own in self.sequences], [borrowed + own for borrowed, own in self.sequences]
            queries, all_keys = (torch.tensor([0, *itertools.accumulate(each)]).int().to(device) for each in lengths)
            self._ragged = Ragged(torch.cat(keys).to(device), (queries, all_keys, max(lengths[0]), max(lengths[1])))
        return self._ragged
