"""The FlashAttention kernels that come with torch, for a GPU and for a CPU, behind one interface.

They are called directly because torch's public functions do not return the log of the softmax's denominator, or
give it no gradient. States are (tokens, heads, size), and keys may have fewer heads than queries. `forward` takes the
queries, keys and values, and returns the output and the log of each denominator as (heads, tokens). `backward` returns
the gradients of those states.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from orarl.models.passes.branches import Spans, find_blocks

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
