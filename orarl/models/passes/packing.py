"""Rows as one sequence in which each prompt stands once, and each distinct response to it once.

    rows       a b c | x y z       a b c | u v       d | w
    sequence   a b c x y   u   d
    predicts       x y z   v   w
                   u

A response's last token predicts nothing, so it is left out.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orarl.models.passes.branches import Branches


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
