"""Attention over a packed sequence, in which a response sees its prompt and itself, without a prompt-by-prompt mask."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from orarl.models.passes.packing import Branches, find_blocks
from orarl.models.passes.ragged import attend_at_once, find_ragged_kernel
from orarl.models.passes.recurrence import BranchingRecurrence

_NAME = "orarl_branches"
_MASK_ROWS = 512


class BranchingAttention:
    """Makes a model's text layers, also recurrent ones, follow the branches. Set `branches` before each call."""

    branches: Branches

    def __init__(self, model: Any) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(_NAME, _attend)  # transformers builds no mask for a name that it does not know
        decoder = model.get_decoder()
        self._config = decoder.config
        self._plain = decoder.config._attn_implementation
        self._recurrences = [BranchingRecurrence(layer) for layer in decoder.layers if hasattr(layer, "linear_attn")]
        decoder.register_forward_pre_hook(self._add_branches, with_kwargs=True)
        self.switch(True)

    @property
    def is_on(self) -> bool:
        return bool(self._config._attn_implementation == _NAME)

    def switch(self, on: bool) -> None:
        """Turn this attention on or off, but never between a forward pass and its backward pass."""
        self._config._attn_implementation = _NAME if on else self._plain
        for recurrence in self._recurrences:
            recurrence.is_on = on

    def _add_branches(self, _: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
        """Pass the branches as an argument of the layers, so that a checkpointed layer gets them again."""
        return (args, {**kwargs, "branches": vars(self).pop("branches")}) if self.is_on else None


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    scaling: float,
    branches: Branches,
    **others: Any,
) -> tuple[Tensor, None]:
    """Take states of shape (1, heads, tokens, size), and return an output of shape (1, tokens, heads, size)."""
    query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, rotation may have widened them
    window = branches.find_window(others.get("sliding_window"))
    states, sinks = (query, key, value, scaling, branches), others.get("s_aux")
    fused_window = window or (branches.window_of_one_call if query.is_cuda else None)  # The CPU's would need masks.
    if kernel := find_ragged_kernel(query.device, query.dtype, query.shape[-1], fused_window is not None):
        return attend_at_once(kernel, *states, fused_window, sinks), None
    return attend_in_turn(*states, window, sinks), None


def attend_in_turn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    branches: Branches,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Call PyTorch's attention once for each sequence. This serves where no fused kernel does: float32 on a GPU."""
    sizes = [own for _, own in branches.sequences]
    pieces = zip(*(states.split(sizes, 2) for states in (query, key, value)), strict=True)
    outputs = []
    for (borrowed, _), (queries, keys, values) in zip(branches.sequences, pieces, strict=True):
        if not borrowed:
            trunk = keys, values
            prompt: list[Tensor] = []
            if window is None and sinks is None:
                outputs.append(_fused(queries, keys, values, scale))
                continue
        if not (prompt and prompt[0].shape[2]):
            prompt = [states[:, :, :borrowed] for states in trunk]
        arguments = queries, prompt[0], keys, prompt[1], values, scale, window, sinks
        if torch.is_grad_enabled():  # Without a checkpoint, each branch would keep a copy of the prompt's keys.
            outputs.append(checkpoint(_attend_branch, *arguments, use_reentrant=False, preserve_rng_state=False))
        else:
            outputs.append(_attend_branch(*arguments))
    return torch.cat([output.transpose(1, 2) for output in outputs], 1)


def _attend_branch(
    query: Tensor,
    prompt_key: Tensor,
    key: Tensor,
    prompt_value: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
) -> Tensor:
    borrowed, own = prompt_key.shape[2], key.shape[2]
    key, value = torch.cat([prompt_key, key], 2), torch.cat([prompt_value, value], 2)
    if own >= borrowed and window is None and sinks is None:  # Padding the queries then costs less than a mask.
        return _fused(pad(query, (0, 0, borrowed, 0)), key, value, scale)[:, :, borrowed:]
    outputs = []
    for rows, seen, sees in find_blocks(own, borrowed + own, window, _MASK_ROWS):
        keys, values, mask = key[:, :, seen], value[:, :, seen], sees.to(query.device)
        if sinks is not None:  # A sink is a key and a value of zeros, whose score stands in the mask.
            keys, values = (pad(states, (0, 0, 0, 1)) for states in (keys, values))
            scores = sinks.to(query)[:, None, None].expand(-1, len(mask), 1)
            mask = torch.cat([mask.to(query).log().expand(len(sinks), -1, -1), scores], 2)[None]
        outputs.append(_fused(query[:, :, rows], keys, values, scale, mask))
    return torch.cat(outputs, 2)


def _fused(query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Tensor | None = None) -> Tensor:
    if query.is_cuda:  # without FlashAttention, the only kernel that keeps no square of scores needs as many key heads
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    shares_heads = query.shape[1] != key.shape[1]
    return scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=shares_heads
    )
