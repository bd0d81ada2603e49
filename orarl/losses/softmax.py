"""Chosen tokens' log-probabilities without a copy of the logits: in chunks, or in one kernel each way on a GPU."""

import functools
import warnings
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

_MOST_ELEMENTS, _FEWEST_ELEMENTS = 2**19, 2**13  # in a chunk, which should stay in a core's cache
_FEWEST_CHUNKS = 64
_LOWEST = -1e4  # in place of a log-prob of -inf, whose product with its probability would be NaN


def token_log_probs(logits: Tensor, tokens: Tensor, first: int = 0, overwrites: bool = False) -> tuple[Tensor, Tensor]:
    """The log-probability of token j at position `first + j`, and the entropy there.

    Args:
        logits: (rows, positions, vocabulary).
        tokens: (rows, tokens) int64.
        overwrites: the logits' gradient may take their place, because no other part of the backward pass reads them.

    Returns:
        Two of (rows, tokens), in float32, or in float64 for float64 logits.
    """
    is_fused = logits.is_cuda and logits.dtype != torch.float64 and tokens.numel()
    return TokenLogProbs.apply(logits, tokens, first, _find_kernels(logits.device) if is_fused else Chunks, overwrites)


@torch.no_grad()
def token_entropy(logits: Tensor, temperature: float) -> Tensor:
    """At each position of (positions, vocabulary). Only a small part of the logits is ever divided at once."""
    parts = [logits] if temperature == 1 else (part / temperature for part in logits.chunk(_FEWEST_CHUNKS))
    return torch.cat([token_log_probs(p[None], p.new_zeros(1, len(p), dtype=torch.long))[1][0] for p in parts])


class Way(Protocol):
    def forward(self, logits: Tensor, tokens: Tensor, results: Tensor) -> None:
        """Fills `results`, (4, rows, tokens): log-prob, entropy, largest logit, log of the sum of exp(logit - that)."""

    def backward(self, logits: Tensor, tokens: Tensor, results: Tensor, upstream: Tensor, gradient: Tensor) -> None:
        """Fills `gradient`. `upstream` is (1 or 2, rows, tokens): the log-probs' gradient, and any of the entropy."""


class TokenLogProbs(torch.autograd.Function):
    """It takes the logits whole, because the gradient of a slice of them would be copied once more."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, tokens: Tensor, first: int, way: Way, overwrites: bool
    ) -> tuple[Tensor, Tensor]:
        ctx.overwrites = overwrites
        ctx.way, ctx.window, tokens = way, slice(first, first + tokens.shape[1]), tokens.contiguous()
        results = logits.new_empty((4, *tokens.shape), dtype=torch.promote_types(logits.dtype, torch.float32))
        way.forward(logits[:, ctx.window], tokens, results)
        ctx.save_for_backward(logits, tokens, results)
        ctx.set_materialize_grads(False)
        return results[0].clone(), results[1].clone()

    @staticmethod
    def backward(ctx: Any, of_log_probs: Tensor | None, of_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        (logits, tokens, results), window = ctx.saved_tensors, ctx.window
        of_log_probs = torch.zeros_like(results[0]) if of_log_probs is None else of_log_probs
        upstream = torch.stack([of_log_probs] if of_entropy is None else [of_log_probs, of_entropy])
        in_place = ctx.overwrites and logits.is_contiguous() and not torch.is_grad_enabled()
        gradient = logits.detach() if in_place else logits.new_empty(logits.shape)
        gradient[:, : window.start] = gradient[:, window.stop :] = 0
        if torch.is_grad_enabled():  # for a second derivative
            gradient[:, window] = _differentiable_gradient(logits[:, window], tokens, upstream[..., None])
        else:
            ctx.way.backward(logits[:, window], tokens, results, upstream, gradient[:, window])
        return gradient, None, None, None, None


def _differentiable_gradient(logits: Tensor, tokens: Tensor, upstream: Tensor) -> Tensor:
    """A logit's slope is `is_chosen - p` for the log-prob, and `-p * (log p + entropy)` for the entropy."""
    log_probs = logits.log_softmax(-1, dtype=upstream.dtype).clamp(min=_LOWEST)
    probabilities, weight = log_probs.exp(), upstream[0]
    if len(upstream) == 2:
        weight = weight + upstream[1] * (log_probs - (probabilities * log_probs).sum(-1, keepdim=True))
    return (-weight * probabilities).scatter_add(2, tokens[..., None], upstream[0])


class Chunks:
    @staticmethod
    def forward(logits: Tensor, tokens: Tensor, results: Tensor) -> None:
        for part in _parts(logits):
            largest = logits[part].amax(-1, keepdim=True).to(results.dtype)
            shifted = logits[part] - largest
            chosen, weights = shifted.gather(2, tokens[part][..., None])[..., 0], shifted.exp()
            total, mean = weights.sum(-1), weights.mul_(shifted).nansum(-1)  # 0 times -inf is 0 here
            results[:, part[0], part[1]] = torch.stack(
                [chosen - total.log(), total.log() - mean / total, largest[..., 0], total.log()]
            )

    @staticmethod
    def backward(logits: Tensor, tokens: Tensor, results: Tensor, upstream: Tensor, gradient: Tensor) -> None:
        for part in _parts(logits):
            _, entropy, largest, log_total = results[:, part[0], part[1], None]
            own, log_probs = upstream[:, part[0], part[1], None], (logits[part] - largest).sub_(log_total)
            weight = -own[0] if len(own) == 1 else log_probs.clamp(min=_LOWEST).add_(entropy).mul_(-own[1]).sub_(own[0])
            gradient[part] = log_probs.exp_().mul_(weight).scatter_add_(2, tokens[part][..., None], own[0])


def _parts(logits: Tensor) -> Iterator[tuple[slice, slice]]:
    rows, positions, vocabulary = logits.shape
    most = _MOST_ELEMENTS if logits.is_cpu else 64 * _MOST_ELEMENTS
    size = max(min(max(logits.numel() // _FEWEST_CHUNKS, _FEWEST_ELEMENTS), most) // vocabulary, 1)
    whole_rows = max(size // max(positions, 1), 1)
    for row in range(0, rows, whole_rows):
        for start in range(0, positions, size):
            yield slice(row, row + whole_rows), slice(start, start + size)


@functools.cache
def _find_kernels(device: torch.device) -> Way:
    """Triton needs a compiler and a card that it knows, so the kernels must first agree with the chunks here."""
    logits = torch.linspace(-9, 9, 6 * 5000, device=device).sin().reshape(2, 3, -1)
    tokens, outputs = torch.arange(6, device=device).reshape(2, 3) * 999, []
    try:
        from orarl.losses.softmax_kernels import Kernels

        for way in (Kernels, Chunks):
            outputs.append((results := logits.new_empty(4, 2, 3), gradient := torch.empty_like(logits)))
            way.forward(logits, tokens, results)
            way.backward(logits, tokens, results, torch.stack([tokens, -tokens]) / 5000, gradient)
        torch.testing.assert_close(*outputs)
    except Exception as error:  # Triton raises many kinds
        warnings.warn(f"Log-probabilities are computed in chunks, as the Triton kernels failed: {error}", stacklevel=1)
        return Chunks
    return Kernels
