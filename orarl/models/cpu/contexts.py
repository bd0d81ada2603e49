"""What a model has read of each row that it is answering. A prompt is read once, however many rows it has."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

# The tensors of each kind of cache layer that can join others.
_STATES = {"DynamicLayer": ("keys", "values"), "LinearAttentionLayer": ("conv_states", "recurrent_states")}


@dataclass(frozen=True)
class Media:
    digest: int  # of the prompt and its pixels
    inputs: dict[str, Tensor] = field(compare=False)  # for the model
    positions: Tensor = field(compare=False)  # (3, tokens): time, height and width


@dataclass(frozen=True, eq=False)
class Contexts:
    logits: Tensor  # (rows, vocabulary), for the next token
    cache: Any
    mask: Tensor  # (rows, tokens), 0 on the padding at the left
    last: Tensor  # (rows,) the latest position. An image takes fewer positions than tokens.

    @classmethod
    def read(cls, model: Any, prompt: Sequence[int], media: Media | None) -> "Contexts":
        positions = torch.arange(len(prompt))[None] if media is None else media.positions[:, None]
        mask = torch.ones(1, len(prompt), dtype=torch.long)
        inputs = {} if media is None else media.inputs
        logits, cache = _forward(model, torch.tensor([prompt]), mask, positions, None, **inputs)
        return cls(logits, cache, mask, positions.max()[None])

    @classmethod
    def join(cls, parts: Sequence["Contexts"]) -> "Contexts":
        """Return one batch of all parts, padded at the left. If there are several, each must be `joinable`."""
        if len(parts) == 1:
            return parts[0]
        width = max(part.mask.shape[1] for part in parts)
        cache = _copy(parts[0].cache)
        for layer, *others in zip(cache.layers, *(part.cache.layers for part in parts), strict=True):
            for name in _STATES[type(layer).__name__]:
                states = [getattr(other, name) for other in others]
                if name in ("keys", "values"):
                    states = [pad(each, (0, 0, width - each.shape[2], 0)) for each in states]
                setattr(layer, name, torch.cat(states))
        mask = torch.cat([pad(part.mask, (width - part.mask.shape[1], 0)) for part in parts])
        return cls(torch.cat([part.logits for part in parts]), cache, mask, torch.cat([part.last for part in parts]))

    @property
    def joinable(self) -> bool:
        """Return whether the cache can join others in a batch, which one with a sliding window cannot."""
        names = ((layer, _STATES.get(type(layer).__name__)) for layer in self.cache.layers)
        return all(own and all(getattr(layer, name) is not None for name in own) for layer, own in names)

    def take(self, rows: list[int]) -> "Contexts":
        """Return the contexts of these rows, which may repeat, and leave this object unchanged."""
        cache = _copy(self.cache) if self.joinable else copy.deepcopy(self.cache)
        cache.reorder_cache(torch.tensor(rows))
        return Contexts(self.logits[rows], cache, self.mask[rows], self.last[rows])

    def extend(self, model: Any, tokens: Tensor) -> "Contexts":
        """Return the contexts after one more token for each row. This object must not be used again."""
        mask = pad(self.mask, (0, 1), value=1)
        last = self.last + 1
        logits, _ = _forward(model, tokens[:, None], mask, last[:, None], self.cache)
        return replace(self, logits=logits, mask=mask, last=last)


def _copy(cache: Any) -> Any:
    """Copy a cache without its tensors. The caller must replace each of them."""
    copied = copy.copy(cache)
    copied.layers = [copy.copy(layer) for layer in cache.layers]
    return copied


def _forward(
    model: Any, tokens: Tensor, mask: Tensor, positions: Tensor, cache: Any, **media: Tensor
) -> tuple[Tensor, Any]:
    options = {"past_key_values": cache, "use_cache": True, "logits_to_keep": 1}
    output = model(tokens, attention_mask=mask, position_ids=positions, **options, **media)
    return output.logits[:, -1].float(), output.past_key_values
