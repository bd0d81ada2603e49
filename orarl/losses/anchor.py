"""The exact KL between two models over the whole vocabulary, a few positions at a time.

A frozen model's last layer lets us keep a position's hidden state in place of its far larger logits.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# This replaces log(0), so that a token which only one model rules out has a large but finite cost.
LOG_FLOOR = math.log(torch.finfo(torch.float32).tiny)

_CHUNK_ELEMENTS = 2**24  # 64 MB in float32

TeacherLogits = Callable[[slice], Tensor]


def chunks(positions: int, vocabulary: int) -> Iterator[slice]:
    size = max(_CHUNK_ELEMENTS // vocabulary, 1)
    return (slice(start, start + size) for start in range(0, positions, size))


def token_kl(student_logits: Tensor, places: Tensor, teacher_logits: TeacherLogits, reverse: bool = False) -> Tensor:
    """Return KL(teacher ‖ student) at each of `places`, or KL(student ‖ teacher) with `reverse`.

    Args:
        student_logits: (positions, vocabulary). Only these get a gradient.
        places: (tokens,) distinct positions.
        teacher_logits: returns the teacher's logits at a slice of `places`. It is called in the forward pass and again
            in the backward pass, so neither distribution is ever kept. If the teacher covers only the first ids of
            the student's vocabulary, both distributions are taken over those ids.

    Returns:
        (tokens,) in float32, or in float64 for float64 logits.
    """
    return _TokenKL.apply(student_logits, places, teacher_logits, reverse)


class _TokenKL(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, places: Tensor, teacher_logits: TeacherLogits, reverse: bool) -> Tensor:
        kl = logits.new_empty(len(places), dtype=torch.promote_types(logits.dtype, torch.float32))
        for part in chunks(len(places), logits.shape[1]):
            student, teacher = _log_probs(logits, places[part], teacher_logits(part), kl.dtype)
            first, second = (student, teacher) if reverse else (teacher, student)
            kl[part] = (first.exp() * (_floored(first) - _floored(second))).sum(-1)
        ctx.save_for_backward(logits, places, kl)
        ctx.teacher_logits = teacher_logits
        ctx.reverse = reverse
        return kl

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        logits, places, kl = ctx.saved_tensors
        gradient = torch.zeros_like(logits)
        for part in chunks(len(places), logits.shape[1]):
            student, teacher = _log_probs(logits, places[part], ctx.teacher_logits(part), kl.dtype)
            if ctx.reverse:
                slope = student.exp() * (_floored(student) - _floored(teacher) - kl[part, None])
            else:
                slope = student.exp() - teacher.exp()
            gradient[places[part], : slope.shape[1]] = (upstream[part, None] * slope).to(logits.dtype)
        return gradient, None, None, None


def _log_probs(logits: Tensor, places: Tensor, teacher: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return logits[places, : teacher.shape[1]].log_softmax(-1, dtype=dtype), teacher.log_softmax(-1, dtype=dtype)


def _floored(log_probs: Tensor) -> Tensor:
    """Replace -inf by `LOG_FLOOR`. NaN stays, so that the guards can find it."""
    return log_probs.masked_fill(log_probs.isneginf(), LOG_FLOOR)


@dataclass(frozen=True, eq=False)
class Head:
    weight: Tensor  # (vocabulary, hidden size)
    bias: Tensor | None = None
    scale: float = 1.0
    soft_cap: float | None = None
    temperature: float = 1.0

    def logits(self, hidden: Tensor) -> Tensor:
        """Return (positions, vocabulary) logits in the weights' precision, so that they round as the student's do."""
        logits = torch.nn.functional.linear(hidden.to(self.weight), self.weight, self.bias)
        if self.scale != 1:
            logits = logits * self.scale
        if self.soft_cap:
            logits = (logits / self.soft_cap).tanh() * self.soft_cap
        return logits if self.temperature == 1 else logits / logits.new_tensor(self.temperature)

    def score(self, hidden: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's log-probability, and the likeliest token in its place. Both are (positions,)."""
        vocabulary = len(self.weight)
        log_probs, likeliest = [], []
        for part in chunks(max(len(tokens), 1), vocabulary):
            every = self.logits(hidden[part]).log_softmax(-1, dtype=torch.float32)
            log_probs.append(every.gather(1, tokens[part, None].clamp(max=vocabulary - 1)).squeeze(1))
            likeliest.append(every.argmax(-1))
        return _floored(torch.cat(log_probs)).masked_fill(tokens >= vocabulary, LOG_FLOOR), torch.cat(likeliest)
