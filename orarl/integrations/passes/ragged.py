"""A whole pack's attention in one call of a GPU's kernel."""

import functools
import inspect
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from orarl.integrations.passes.branches import Branches

logger = logging.getLogger(__name__)


def attend_at_once(
    kernel: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, scale: float, branches: Branches
) -> Tensor:
    """One call of FlashAttention for sequences of any lengths, which aligns a causal mask to the last key."""
    ragged = branches.ragged(query.device)
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    key, value = (states.index_select(0, ragged.keys) for states in (key, value))
    options: dict[str, Any] = {"scale": scale, "window_size": (-1, 0)}
    if _shares_heads(kernel):
        options["enable_gqa"] = True
    else:
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    return kernel(query.contiguous(), key, value, *ragged.sizes, **options)[None]


@functools.cache
def _shares_heads(kernel: Callable[..., Any]) -> bool:
    return "enable_gqa" in inspect.signature(kernel).parameters


@functools.cache
def find_ragged_kernel(device: torch.device, dtype: torch.dtype, size: int) -> Callable[..., Any] | None:
    """PyTorch's is new and needs a recent card, so it must first agree with the definition on this one."""
    if device.type != "cuda" or dtype == torch.float32:
        return None
    try:
        from torch.nn.attention.varlen import varlen_attn

        check_ragged_kernel(varlen_attn, device, dtype, size)
    except (ImportError, TypeError, ValueError, RuntimeError, AssertionError) as error:
        logger.warning("orarl: attention takes a call for each response, as torch's varlen_attn failed: %s", error)
        return None
    return varlen_attn


def check_ragged_kernel(kernel: Callable[..., Any], device: torch.device, dtype: torch.dtype, size: int) -> None:
    random, results = torch.Generator().manual_seed(0), []
    states = [torch.randn(1, heads, 50, size, generator=random).to(device, dtype) for heads in (4, 2, 2)]
    branches = Branches([(3, [9, 7, 2]), (20, [5, 4])])
    # A checkpointed layer around this must not count what it saves.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        for attend, precision in ((functools.partial(attend_at_once, kernel), dtype), (_attend_exactly, torch.float64)):
            query, key, value = (each.to(precision, copy=True).requires_grad_() for each in states)
            output = attend(query, key, value, size**-0.5, branches)
            gradients = torch.autograd.grad(output.square().sum(), (query, key, value))
            results.append(torch.cat([each.flatten().double() for each in (output.detach(), *gradients)]))
    if not (error := (results[0] - results[1]).norm() / results[1].norm()) < 0.03:
        raise AssertionError(f"its result is off by {error:.0%}")


def _attend_exactly(query: Tensor, key: Tensor, value: Tensor, scale: float, branches: Branches) -> Tensor:
    sees, start, trunk = torch.zeros(query.shape[2], query.shape[2], dtype=torch.bool), 0, 0
    for borrowed, own in branches.sequences:
        trunk = trunk if borrowed else start
        sees[start : start + own, trunk : trunk + borrowed] = sees[start : start + own, start : start + own] = True
        start += own
    mask = sees.tril().to(query.device)
    return scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True).transpose(1, 2)
