"""Micro-batches of whole groups, which are measured by the memory that they take and not by their rows."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from orarl.models.passes.architectures import HYBRID_TYPES, find_window
from orarl.models.passes.packing import TokenRow, find_firsts
from orarl.models.passes.recurrence import CHUNK

Rows = list[int]

_MOST_REPEATED = 1.5  # If cutting the groups multiplies the computed tokens by more than this, the user is told.


class Footprint(NamedTuple):
    """An estimate of memory on the fast paths, each field as a share of what a plain token takes at its higher peak.

    A pass has two peaks: inside a layer, and at the logits. On the plain path each token takes part in both, so the
    user's limit on tokens covers the higher. Our fewer logits may leave room for more tokens in the layers.
    """

    in_layer: float = 1  # what a computed token takes inside a layer
    at_logits: float = 0  # what it still takes when the logits are made
    logits: float = 1  # what the logits of one response token take
    state: float = 0  # what a further response takes for its copy of the prompt's recurrent state
    borrowed_key: float = 0  # what it takes for each token of the prompt that its sliding window covers
    window: int = 0
    peak: float = 1  # The unit of the shares above, in numbers of the model's precision.

    def tokens(self, computed: int, scored: int, borrowed: Sequence[int] = ()) -> float:
        """Return the memory in plain tokens. `scored` includes the tokens of repeated rows, which are not computed.

        `borrowed` has the length of the prompt for each response but the first of its group.
        """
        copies = sum(self.state + self.borrowed_key * min(length, self.window) for length in borrowed)
        return max(computed * self.in_layer, computed * self.at_logits + scored * self.logits) + copies


def estimate_footprint(config: Any, *, trains: bool, is_checkpointed: bool, has_logits: bool = True) -> Footprint:
    """Estimate a model's footprint, erring towards less room.

    Activations are counted high, and logits only once, as if their gradient overwrote them. Fused kernels have no
    logits, only a copy of the hidden states.
    """
    text = config.get_text_config()
    width = text.hidden_size
    size = getattr(text, "head_dim", None) or width // text.num_attention_heads
    attention = (text.num_attention_heads + text.num_key_value_heads) * size
    dense = getattr(text, "intermediate_size", 0)
    experts = getattr(text, "num_experts_per_tok", 0)
    inner = max(dense, experts * (getattr(text, "moe_intermediate_size", dense) + width))
    inner += getattr(text, "shared_expert_intermediate_size", 0)
    recurrence, state = _estimate_recurrence(text) if config.model_type in HYBRID_TYPES else (0, 0)

    saved = 8 * width + max(5 * attention, recurrence) + 4 * inner  # A layer saves this, with float32 copies.
    passing = 2 * width + attention + 2 * inner  # A layer's gradients take this.
    kept = 4 * width  # the embeddings and the last norm
    if trains and not is_checkpointed:
        kept += text.num_hidden_layers * saved
        state *= text.num_hidden_layers
        layer = passing
    else:
        kept += text.num_hidden_layers * width if trains else 0
        layer = saved + passing
    logits = text.vocab_size if has_logits else 2 * width
    # A key, a value and their gradients, which FlashAttention first makes for each head of the queries.
    borrowed_key = (4 * text.num_key_value_heads + 2 * text.num_attention_heads) * size
    peak = kept + max(layer, logits)
    window = find_window(config) or 0
    shares = (size / peak for size in (kept + layer, kept, logits, state, borrowed_key))
    return Footprint._make((*shares, window, peak))


def _estimate_recurrence(text: Any) -> tuple[float, float]:
    """Return what a gated delta layer saves for a token and for a response. A number in float32 counts twice."""
    from transformers.utils.import_utils import is_flash_linear_attention_available

    heads, keys, values = text.linear_num_value_heads, text.linear_key_head_dim, text.linear_value_head_dim
    state = 2 * heads * keys * values
    saved = 4 * (2 * text.linear_num_key_heads * keys + heads * values) + heads * (4 * keys + 8 * values)
    saved += 2 * state / CHUNK
    if not is_flash_linear_attention_available():  # transformers' loop saves a square for each token of a chunk.
        saved += 2 * heads * (CHUNK**2 / 3 + 6 * CHUNK + 8 * keys + 4 * values)
    return saved, 4 * state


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
        self._groups = list(groups.values())
        pieces = [piece for group in self._groups for piece in self._cut(group)]
        self.repeats = sum(map(self.tokens, pieces)) / sum(map(self.tokens, self._groups))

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
