"""Computes chosen tokens' log-probabilities without a copy of the logits: in chunks, or by kernels on a GPU."""

import functools
import warnings
from collections.abc import Iterator
from numbers import Integral
from typing import Any, Protocol

import torch
from torch import Tensor

from orarl.errors import OraRLError

_FEWEST_ELEMENTS, _MOST_ELEMENTS = 2**13, 2**19  # A chunk should be small enough to stay in a core's cache.
_FEWEST_CHUNKS = 64
_LOWEST = -1e4  # This replaces a log-prob of -inf, whose product with its probability would be NaN.


def token_log_probs(logits: Tensor, tokens: Tensor, first: int = 0, overwrites: bool = False) -> tuple[Tensor, Tensor]:
    """Return the log-probability of token j at position `first + j`, and the entropy there.

    Args:
        logits: (rows, positions, vocabulary).
        tokens: (rows, tokens) int64.
        overwrites: lets the gradient overwrite the logits. Set it only if nothing else in the backward pass reads them.

    Returns:
        Two tensors of (rows, tokens), in float32, or in float64 for float64 logits.
    """
    is_fused = logits.is_cuda and logits.dtype != torch.float64 and tokens.numel()
    backend = _find_kernels(logits.device) if is_fused else Chunks
    return TokenLogProbs.apply(logits, tokens, first, backend, overwrites)


@torch.no_grad()
def token_entropy(logits: Tensor, temperature: float) -> Tensor:
    """Return the entropy at each position of (positions, vocabulary), without a divided copy of all the logits."""
    parts = [logits] if temperature == 1 else (part / temperature for part in logits.chunk(_FEWEST_CHUNKS))
    entropies = []
    for part in parts:
        _, entropy = token_log_probs(part[None], part.new_zeros(1, len(part), dtype=torch.long))  # Any token will do.
        entropies.append(entropy[0])
    return torch.cat(entropies)


class Backend(Protocol):
    def forward(self, logits: Tensor, tokens: Tensor, results: Tensor) -> None:
        """Fill `results`, (4, rows, tokens), with log-prob, entropy, largest logit and logsumexp(logits - largest)."""

    def backward(self, logits: Tensor, tokens: Tensor, results: Tensor, upstream: Tensor, gradient: Tensor) -> None:
        """Fill `gradient`. `upstream`, (1 or 2, rows, tokens), holds the gradients of log-probs and any entropy."""


class TokenLogProbs(torch.autograd.Function):
    """This takes the whole logits and not a slice, because the gradient of a slice would be copied once more."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, tokens: Tensor, first: int, backend: Backend, overwrites: bool
    ) -> tuple[Tensor, Tensor]:
        ctx.overwrites = overwrites
        ctx.backend = backend
        ctx.window = slice(first, first + tokens.shape[1])
        tokens = tokens.contiguous()
        results = logits.new_empty((4, *tokens.shape), dtype=torch.promote_types(logits.dtype, torch.float32))
        backend.forward(logits[:, ctx.window], tokens, results)
        ctx.save_for_backward(logits, tokens, results)
        ctx.set_materialize_grads(False)
        return results[0].clone(), results[1].clone()

    @staticmethod
    def backward(ctx: Any, of_log_probs: Tensor | None, of_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        logits, tokens, results = ctx.saved_tensors
        window = ctx.window
        of_log_probs = torch.zeros_like(results[0]) if of_log_probs is None else of_log_probs
        upstream = torch.stack([of_log_probs] if of_entropy is None else [of_log_probs, of_entropy])
        in_place = ctx.overwrites and logits.is_contiguous() and not torch.is_grad_enabled()
        gradient = logits.detach() if in_place else logits.new_empty(logits.shape)
        gradient[:, : window.start] = gradient[:, window.stop :] = 0
        if torch.is_grad_enabled():  # for a second derivative
            gradient[:, window] = _differentiable_gradient(logits[:, window], tokens, upstream[..., None])
        else:
            ctx.backend.backward(logits[:, window], tokens, results, upstream, gradient[:, window])
        return gradient, None, None, None, None


def _differentiable_gradient(logits: Tensor, tokens: Tensor, upstream: Tensor) -> Tensor:
    """Return the logits' gradient: `is_chosen - p` for the log-prob, and `-p * (log p + entropy)` for the entropy."""
    log_probs = logits.log_softmax(-1, dtype=upstream.dtype).clamp(min=_LOWEST)
    probabilities = log_probs.exp()
    weight = upstream[0]
    if len(upstream) == 2:
        weight = weight + upstream[1] * (log_probs - (probabilities * log_probs).sum(-1, keepdim=True))
    return (-weight * probabilities).scatter_add(2, tokens[..., None], upstream[0])


class Chunks:
    @staticmethod
    def forward(logits: Tensor, tokens: Tensor, results: Tensor) -> None:
        for part in _parts(logits):
            largest = logits[part].amax(-1, keepdim=True).to(results.dtype)
            shifted = logits[part] - largest
            chosen = shifted.gather(2, tokens[part][..., None])[..., 0]
            weights = shifted.exp()
            total = weights.sum(-1)
            entropy = total.log() - weights.mul_(shifted).nansum(-1) / total  # nansum counts 0 * -inf as 0.
            results[:, part[0], part[1]] = torch.stack([chosen - total.log(), entropy, largest[..., 0], total.log()])

    @staticmethod
    def backward(logits: Tensor, tokens: Tensor, results: Tensor, upstream: Tensor, gradient: Tensor) -> None:
        for part in _parts(logits):
            _, entropy, largest, log_total = results[:, part[0], part[1], None]
            outer = upstream[:, part[0], part[1], None]
            log_probs = (logits[part] - largest).sub_(log_total)
            weight = -outer[0]
            if len(outer) == 2:
                weight = log_probs.clamp(min=_LOWEST).add_(entropy).mul_(-outer[1]).sub_(outer[0])
            gradient[part] = log_probs.exp_().mul_(weight).scatter_add_(2, tokens[part][..., None], outer[0])


def _parts(logits: Tensor) -> Iterator[tuple[slice, slice]]:
    """Yield the rows and positions of each chunk, which is either a part of one long row or several short rows."""
    rows, positions, vocabulary = logits.shape
    most = _MOST_ELEMENTS if logits.is_cpu else 64 * _MOST_ELEMENTS
    elements = min(max(logits.numel() // _FEWEST_CHUNKS, _FEWEST_ELEMENTS), most)
    size = max(elements // vocabulary, 1)
    whole_rows = max(size // max(positions, 1), 1)
    for row in range(0, rows, whole_rows):
        for start in range(0, positions, size):
            yield slice(row, row + whole_rows), slice(start, start + size)


@functools.cache
def _find_kernels(device: torch.device) -> Backend:
    """Return the kernels if they agree with the chunks here, since Triton needs a compiler and a GPU that it knows."""
    logits = torch.linspace(-9, 9, 6 * 5000, device=device).sin().reshape(2, 3, -1)
    tokens = torch.arange(6, device=device).reshape(2, 3) * 999
    outputs = []
    try:
        from orarl.losses.softmax_kernels import Kernels

        for backend in (Kernels, Chunks):
            results, gradient = logits.new_empty(4, 2, 3), torch.empty_like(logits)
            backend.forward(logits, tokens, results)
            backend.backward(logits, tokens, results, torch.stack([tokens, -tokens]) / 5000, gradient)
            outputs.append((results, gradient))
        torch.testing.assert_close(*outputs)
    except Exception as error:  # Triton raises errors of many kinds.
        warnings.warn(f"Log-probabilities are computed in chunks, as the Triton kernels failed: {error}", stacklevel=1)
        return Chunks
    return Kernels


def response_token_logps(logits: Tensor, response_ids: Tensor, response_start: int) -> Tensor:
    """Give response token j its log-softmax value at position `response_start - 1 + j`, which predicts it.

    Args:
        logits: a causal model's (..., positions, vocabulary), over prompt and response.
        response_ids: (..., response tokens) integers.
        response_start: the prompt's length, padding included.

    Returns:
        (..., response tokens), computed in float32 (float64 for float64 logits), without a copy of the logits.
    """
    if isinstance(response_start, bool) or not isinstance(response_start, Integral) or response_start < 1:
        raise OraRLError(f"response_start must be a whole number of at least 1, not {response_start!r}.")
    if logits.ndim < 2 or response_ids.ndim != logits.ndim - 1 or response_ids.shape[:-1] != logits.shape[:-2]:
        raise OraRLError(
            "logits must be (..., positions, vocabulary) and response_ids (..., response tokens), "
            f"but their shapes are {tuple(logits.shape)} and {tuple(response_ids.shape)}."
        )
    positions, vocabulary = logits.shape[-2:]
    first, length = response_start - 1, response_ids.shape[-1]
    if first + length > positions:
        raise OraRLError(
            f"{length} response tokens after a prompt of {response_start} need logits at {first + length} positions, "
            f"but there are {positions}."
        )
    if response_ids.is_floating_point() or ((response_ids < 0) | (response_ids >= vocabulary)).any():
        raise OraRLError(f"response_ids must be integers from 0 to {vocabulary - 1}; pad with a real token id.")

    rows = logits.shape[:-2].numel()
    tokens = response_ids.long().reshape(rows, length)
    log_probs, _ = token_log_probs(logits.reshape(rows, positions, vocabulary), tokens, first)
    return log_probs.reshape(response_ids.shape)
