"""Rows as one sequence in which each prompt stands once, and each distinct response to it once.

    rows       a b c | x y z       a b c | u v       d | w
    sequence   a b c x y   u   d
    predicts       x y z   v   w
                   u

A response's last token predicts nothing, so it is left out.

A prompt and its first response are one causal sequence. Each further response is a *branch*: a causal sequence of its
own, whose tokens also see the whole prompt. Under a sliding window, a token sees only the last few of those.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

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


@dataclass(frozen=True, eq=False)
class TokenRow:
    prompt: Tensor
    response: Tensor
    positions: Tensor | None = None  # (..., tokens); None counts from 0
    media: dict[str, Any] | None = None
    is_alone: bool = False  # Some of its media stand in its response, so no other row can share its prompt.

    @property
    def tokens(self) -> Tensor:
        return torch.cat([self.prompt, self.response])


class Firsts(NamedTuple):
    """For a row, the number of the first row with the same prompt, and of the first with the same response too."""

    prompt: int
    response: int


class Pack(NamedTuple):
    input_ids: Tensor  # (1, tokens)
    position_ids: Tensor  # (..., 1, tokens)
    media: list[dict[str, Any]]  # each prompt's, in order
    branches: Branches
    places: Tensor  # the position that predicts each response token, for the rows in their order


def mark_if_alone(row: TokenRow, config: Any) -> TokenRow:
    """Mark a row to which a tool has returned an image. `config` is the model's config in transformers."""
    placeholders = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "video"))
    is_alone = row.media and any((row.response == token).any() for token in placeholders if token is not None)
    return replace(row, is_alone=True) if is_alone else row


def find_firsts(rows: Sequence[TokenRow]) -> list[Firsts]:
    """Compare rows by their tokens and their media, since different videos can have the same placeholder tokens."""
    prompts: dict[bytes, list[int]] = {}
    responses: dict[tuple[int, bytes], int] = {}
    firsts = []
    for number, row in enumerate(rows):
        alike = [] if row.is_alone else prompts.setdefault(_as_bytes(row.prompt), [])
        first = next((other for other in alike if _same_media(rows[other].media or {}, row.media or {})), number)
        if first == number:
            alike.append(number)
        firsts.append(Firsts(first, responses.setdefault((first, _as_bytes(row.response)), number)))
    return firsts


def pack(rows: Sequence[TokenRow]) -> Pack:
    firsts = find_firsts(rows)
    groups: dict[int, list[int]] = {}
    for group, number in dict.fromkeys(firsts):
        groups.setdefault(group, []).append(number)

    tokens, positions, spans = [], [], []
    places = {}
    length = 0
    for first, members in groups.items():
        prompt = len(rows[first].prompt)
        tokens.append(rows[first].prompt)
        positions.append(_positions(rows[first])[..., :prompt])
        length += prompt
        last_of_prompt = length - 1
        sizes = []
        for number in sorted(members, key=lambda number: -len(rows[number].response)):
            row = rows[number]
            size = len(row.response[:-1])
            sizes.append(size)
            tokens.append(row.response[:size])
            positions.append(_positions(row)[..., prompt : prompt + size])
            own = torch.cat([torch.tensor([last_of_prompt]), torch.arange(length, length + size)])
            places[number] = own[: len(row.response)]
            length += size
        spans.append((prompt, sizes))

    input_ids = torch.cat(tokens)[None]
    return Pack(
        input_ids,
        torch.cat(positions, -1).unsqueeze(-2),
        [media for first in groups if (media := rows[first].media)],
        Branches(spans),
        torch.cat([places[first.response] for first in firsts]).to(input_ids.device),
    )


def _positions(row: TokenRow) -> Tensor:
    if row.positions is not None:
        return row.positions
    return torch.arange(len(row.prompt) + len(row.response), device=row.prompt.device)


def _as_bytes(tokens: Tensor) -> bytes:
    return tokens.cpu().numpy().tobytes()


def _same_media(one: dict[str, Any], other: dict[str, Any]) -> bool:
    def same(a: Any, b: Any) -> bool:
        if isinstance(a, Tensor):
            return a is b or a.is_set_to(b) or a.equal(b)
        return a is b or a == b

    return one.keys() == other.keys() and all(same(value, other[name]) for name, value in one.items())
