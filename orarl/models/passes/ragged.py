"""A whole pack's attention in two calls of a kernel, with no copy of a prompt's keys for each of its responses.

A branch attends to itself in the first call and to its prompt in the second. Its output is the mean of the two,
weighted by their softmax's denominators. Given that output and the sum of the denominators, the kernel's own backward
pass is exact for each part, as in ring attention. So a layer keeps no more for a token than on the plain path.

A sink, as in gpt-oss, is a further term of the denominator that has no value. Under a sliding window each branch sees
another part of the prompt, so there is one call, with copies of those keys that last only as long as the call. That
is also the cheaper way for long responses to a short prompt.

`GpuKernel` and `CpuKernel` call torch's FlashAttention kernels directly, because its public functions do not return the
log of the softmax's denominator, or give it no gradient. States are (tokens, heads, size), and keys may have fewer
heads than queries. `forward` takes the queries, keys and values, and returns the output and the log of each denominator
as (heads, tokens). `backward` returns the gradients of those states.
"""

import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from orarl.models.passes.packing import Branches, Ragged, Spans, find_blocks

logger = logging.getLogger(__name__)

_aten = torch.ops.aten
_MASK_ROWS = 256


class GpuKernel:
    """Makes one call for all sequences, with the arguments that torch's own `varlen_attn` gives it."""

    @staticmethod
    def forward(states: Sequence[Tensor], spans: Spans, scale: float) -> tuple[Tensor, Tensor]:
        arguments = *states, *_describe(spans), False
        output, log_total, *_ = _aten._flash_attention_forward(*arguments, scale=scale, **_describe_window(spans))
        return output, log_total

    @staticmethod
    def backward(
        upstream: Tensor, states: Sequence[Tensor], output: Tensor, log_total: Tensor, spans: Spans, scale: float
    ) -> Sequence[Tensor]:
        no_seed, unused = output.new_empty(2, dtype=torch.uint64), output.new_empty(0)  # only dropout reads them
        arguments = upstream, *states, output, log_total.contiguous(), *_describe(spans), no_seed, unused
        return _aten._flash_attention_backward(*arguments, scale=scale, **_describe_window(spans))


class CpuKernel:
    """Makes one call for each sequence, in float32, because the kernel is several times as slow in 16 bits."""

    @staticmethod
    def forward(states: Sequence[Tensor], spans: Spans, scale: float) -> tuple[Tensor, Tensor]:
        query, key, value = states
        output = torch.empty_like(query)
        log_total = _widen(query.new_empty(query.shape[1], len(query)))
        for queries, keys, masking in _calls(spans, log_total.dtype):
            inputs = _as_batch(query[queries], key[keys], value[keys])
            own, total = _aten._scaled_dot_product_flash_attention_for_cpu(*inputs, 0, **masking, scale=scale)
            output[queries], log_total[:, queries] = own[0].transpose(0, 1), total[0]
        return output, log_total

    @staticmethod
    def backward(
        upstream: Tensor, states: Sequence[Tensor], output: Tensor, log_total: Tensor, spans: Spans, scale: float
    ) -> Sequence[Tensor]:
        query, key, value = states
        gradients = [torch.zeros_like(each) for each in states]
        for queries, keys, masking in _calls(spans, log_total.dtype):
            inputs = _as_batch(upstream[queries], query[queries], key[keys], value[keys], output[queries])
            parts = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *inputs, log_total[None, :, queries], 0, **masking, scale=scale
            )
            for gradient, places, part in zip(gradients, (queries, keys, keys), parts, strict=True):
                gradient[places] += part[0].transpose(0, 1)
        return gradients


Kernel = type[GpuKernel] | type[CpuKernel]


def _describe(spans: Spans) -> tuple[Tensor, Tensor, int, int, float, bool]:
    """Return the kernel's arguments for the spans. A longest query of 1 would select its decoding path, so say 2."""
    return *spans.bounds, max(*spans.queries, 2), max(spans.keys), 0.0, spans.is_causal


def _describe_window(spans: Spans) -> dict[str, int]:
    return {"window_size_left": spans.window - 1, "window_size_right": 0} if spans.window else {}


def _calls(spans: Spans, dtype: torch.dtype) -> Iterator[tuple[slice, slice, dict[str, Any]]]:
    """Yield the queries, the keys and the masking of each call of the CPU's kernel, which knows no window."""
    query = key = 0
    for queries, keys in zip(spans.queries, spans.keys, strict=True):
        if spans.window is None:
            yield slice(query, query + queries), slice(key, key + keys), {"is_causal": spans.is_causal}
        else:
            for own, seen, sees in find_blocks(queries, keys, spans.window, _MASK_ROWS):
                masking = {"is_causal": False, "attn_mask": sees.to(dtype).log()}
                yield slice(query + own.start, query + own.stop), slice(key + seen.start, key + seen.stop), masking
        query, key = query + queries, key + keys


def _as_batch(*states: Tensor) -> list[Tensor]:
    return [_widen(each).transpose(0, 1)[None] for each in states]


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def attend_at_once(
    kernel: Kernel,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    branches: Branches,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Take states of shape (1, heads, tokens, size), and return an output of shape (1, tokens, heads, size)."""
    states = (each.squeeze(0).transpose(0, 1).contiguous() for each in (query, key, value))
    return _TwoParts.apply(kernel, branches.ragged(query.device, window), scale, sinks, *states)[None]


class _TwoParts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernel: Kernel, ragged: Ragged, scale: float, sinks: Tensor | None, *states: Tensor
    ) -> Tensor:
        with torch.autocast(states[0].device.type, enabled=False):
            output, log_total = kernel.forward(_own(states, ragged), ragged.own, scale)
            if len(branches := ragged.branches):
                of_prompt, log_part = kernel.forward(_borrowed(states, ragged), ragged.borrowed, scale)
                log_total[:, branches] = log_whole = torch.logaddexp(log_total[:, branches], log_part)
                share = (log_part - log_whole).exp().T[..., None]
                output[branches] = output[branches].to(share).lerp_(of_prompt.to(share), share).to(output)
            if sinks is not None:
                log_whole = torch.logaddexp(log_total, sinks[:, None].to(log_total))
                output *= (log_total - log_whole).exp().T[..., None]
                log_total = log_whole
        ctx.settings = kernel, ragged, scale
        ctx.save_for_backward(output, log_total, sinks, *states)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        kernel, ragged, scale = ctx.settings
        output, log_total, sinks, *states = ctx.saved_tensors
        with torch.autocast(output.device.type, enabled=False):
            saved = _own(states, ragged), output, log_total
            gradients = list(kernel.backward(upstream.contiguous(), *saved, ragged.own, scale))
            if (keys := ragged.windowed_keys) is not None:
                for number in (1, 2):
                    gradients[number] = torch.zeros_like(states[number]).index_add_(0, keys, gradients[number])
            if len(branches := ragged.branches):
                saved = _borrowed(states, ragged), output[branches], log_total[:, branches]
                parts = kernel.backward(upstream[branches], *saved, ragged.borrowed, scale)
                for gradient, places, part in zip(gradients, _places(ragged), parts, strict=True):
                    gradient.index_add_(0, places, part)
            of_sinks = None
            if sinks is not None:  # A sink's share of the denominator shrinks the whole output.
                along = (upstream.to(log_total) * output).sum(-1).T
                of_sinks = -((sinks[:, None] - log_total).exp() * along).sum(1).to(sinks)
        return None, None, None, of_sinks, *gradients


def _own(states: Sequence[Tensor], ragged: Ragged) -> Sequence[Tensor]:
    query, key, value = states
    return states if ragged.windowed_keys is None else (query, key[ragged.windowed_keys], value[ragged.windowed_keys])


def _places(ragged: Ragged) -> tuple[Tensor, Tensor, Tensor]:
    return ragged.branches, ragged.prompts, ragged.prompts


def _borrowed(states: Any, ragged: Ragged) -> list[Tensor]:
    return [each[places] for each, places in zip(states, _places(ragged), strict=True)]


@functools.cache
def find_ragged_kernel(device: torch.device, dtype: torch.dtype, size: int, has_window: bool = False) -> Kernel | None:
    """Return a kernel that has passed `_check_ragged_kernel`, or None. Kernels vary with torch and with the card."""
    if device.type != "cpu" and (device.type != "cuda" or dtype.itemsize != 2):
        return None
    kernel: Kernel = CpuKernel if device.type == "cpu" else GpuKernel
    try:
        for window in (70, 1000) if has_window else (None,):  # One that hides nothing takes another path in the kernel.
            _check_ragged_kernel(kernel, device, dtype, size, window)
    except (AttributeError, IndexError, TypeError, ValueError, RuntimeError, AssertionError) as error:
        logger.warning("orarl: attention takes a call for each response, as torch's fused kernel failed: %s", error)
        return None
    return kernel


def _check_ragged_kernel(
    kernel: Kernel, device: torch.device, dtype: torch.dtype, size: int, window: int | None
) -> None:
    """Raise unless the output and gradients are exact, on sequences shorter and longer than a kernel's blocks."""
    branches = Branches([(3, [9, 7, 2]), (4, [2]), (150, [140, 135, 1])])
    tokens = sum(own for _, own in branches.sequences)
    random = torch.Generator().manual_seed(0)
    results = []
    states = [torch.randn(1, heads, tokens, size, generator=random).to(device, dtype) for heads in (4, 2, 2)]
    # A checkpointed layer around this must not count what it saves.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        for attend, precision in ((functools.partial(attend_at_once, kernel), dtype), (_attend_exactly, torch.float64)):
            query, key, value = (each.to(precision, copy=True).requires_grad_() for each in states)
            output = attend(query, key, value, size**-0.5, branches, window)
            results.append([output.detach(), *torch.autograd.grad(output.square().sum(), (query, key, value))])
    for found, exact in zip(*results, strict=True):
        error = (found - exact).norm() / exact.norm()
        if not error < 4 * torch.finfo(dtype).eps + 1e-5:  # NaN fails too.
            raise AssertionError(f"its result is off by {error:.2%}")


def _attend_exactly(
    query: Tensor, key: Tensor, value: Tensor, scale: float, branches: Branches, window: int | None
) -> Tensor:
    sees = torch.zeros(query.shape[2], query.shape[2], dtype=torch.bool)
    start = trunk = 0
    for borrowed, own in branches.sequences:
        trunk = trunk if borrowed else start
        sees[start : start + own, trunk : trunk + borrowed] = sees[start : start + own, start : start + own] = True
        start += own
    sees = sees.tril()
    mask = (sees & (sees.flip(1).cumsum(1).flip(1) <= window) if window else sees).to(query.device)
    return scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True).transpose(1, 2)
