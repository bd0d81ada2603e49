"""A `softmax.Backend` in Triton, whose kernels each read a position's logits once.

The kernels of flash-attn and Liger take a matrix, so a window of each row's positions would be copied both ways, and
they give no entropy.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK, _WARPS = 8192, 16


class Kernels:
    @staticmethod
    def forward(logits: Tensor, tokens: Tensor, results: Tensor) -> None:
        with torch.cuda.device_of(logits):
            _forward[(tokens.numel(),)](
                logits, tokens, results, *logits.stride(), *logits.shape[1:], block=_BLOCK, num_warps=_WARPS
            )

    @staticmethod
    def backward(logits: Tensor, tokens: Tensor, results: Tensor, upstream: Tensor, gradient: Tensor) -> None:
        sizes = *logits.stride(), gradient.stride(0), *logits.shape[1:]
        options = {"has_entropy": len(upstream) == 2, "block": _BLOCK, "num_warps": _WARPS}
        with torch.cuda.device_of(logits):
            _backward[(tokens.numel(), triton.cdiv(logits.shape[2], _BLOCK))](
                logits, tokens, results, upstream, gradient, *sizes, **options
            )


@triton.jit
def _forward(
    logits: tl.tensor,
    tokens: tl.tensor,
    results: tl.tensor,
    row_stride: tl.tensor,
    position_stride: tl.tensor,
    id_stride: tl.tensor,
    positions: tl.tensor,
    vocabulary: tl.constexpr,
    block: tl.constexpr,
) -> None:
    number, count = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    logits += number // positions * row_stride + number % positions * position_stride
    # `total` sums exp(x - largest) and `mean` sums that times (x - largest). Both are rescaled when `largest` grows.
    # Each run of logits that one thread loads at once has sums of its own, so the threads meet only at the end.
    run: tl.constexpr = 1 if vocabulary % 16 else 8  # Triton loads them one by one unless the rows are aligned.
    runs = tl.arange(0, block // run)[:, None] * run + tl.arange(0, run)[None, :]
    largest = tl.full((block // run,), -1e30, tl.float32)
    total, mean = tl.zeros_like(largest), tl.zeros_like(largest)
    for start in range(0, vocabulary, block):
        ids = start + runs
        values = tl.load(logits + ids * id_stride, ids < vocabulary, float("-inf")).to(tl.float32)
        grown = tl.maximum(largest, tl.max(values, 1))
        shifted = tl.maximum(values - grown[:, None], -1e30, tl.PropagateNan.ALL)
        shrink, weights = tl.exp(largest - grown), tl.exp(shifted)
        mean = shrink * (mean + (largest - grown) * total) + tl.sum(weights * shifted, 1)
        total = shrink * total + tl.sum(weights, 1)
        largest = grown
    behind = largest - tl.max(largest)
    mean, total = tl.sum(tl.exp(behind) * (mean + behind * total)), tl.sum(tl.exp(behind) * total)
    largest = tl.max(largest)
    chosen = tl.load(logits + tl.load(tokens + number) * id_stride).to(tl.float32)
    tl.store(results + number, chosen - largest - tl.log(total))
    tl.store(results + count + number, tl.log(total) - mean / total)
    tl.store(results + 2 * count + number, largest)
    tl.store(results + 3 * count + number, tl.log(total))


@triton.jit
def _backward(
    logits: tl.tensor,
    tokens: tl.tensor,
    results: tl.tensor,
    upstream: tl.tensor,
    gradient: tl.tensor,
    row_stride: tl.tensor,
    position_stride: tl.tensor,
    id_stride: tl.tensor,
    gradient_row_stride: tl.tensor,
    positions: tl.tensor,
    vocabulary: tl.tensor,
    has_entropy: tl.constexpr,
    block: tl.constexpr,
) -> None:
    number, count = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    row, position = number // positions, number % positions
    ids = tl.program_id(1) * block + tl.arange(0, block)
    values = tl.load(logits + row * row_stride + position * position_stride + ids * id_stride, ids < vocabulary, 0)
    largest, log_total = tl.load(results + 2 * count + number), tl.load(results + 3 * count + number)
    log_probs = values.to(tl.float32) - largest - log_total
    probabilities = tl.exp(log_probs)
    slope = tl.load(upstream + number) * (tl.where(ids == tl.load(tokens + number), 1.0, 0.0) - probabilities)
    if has_entropy:
        surprise = tl.maximum(log_probs, -1e4) + tl.load(results + count + number)
        slope -= tl.load(upstream + count + number) * probabilities * surprise
    tl.store(gradient + row * gradient_row_stride + position * vocabulary + ids, slope, ids < vocabulary)
