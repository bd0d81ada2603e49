"""On-policy distillation (OPD) from a teacher's log-probabilities of the student's own tokens."""

from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from orarl.errors import OraRLError

_SURE = 1e-12  # A log-prob this near to 0 counts as certainty.


@dataclass(frozen=True, eq=False)
class ClippedRatio:
    """PPO's importance ratio against `old_logp`, with verl's three bounds."""

    old_logp: Tensor
    lowest: float
    highest: float
    highest_when_negative: float  # the dual clip of Ye et al., arXiv 1912.09729

    def losses(self, logp: Tensor, advantage: Tensor) -> Tensor:
        ratio = (logp - self.old_logp).clamp(-20, 20).exp()
        bounded = torch.where(
            advantage < 0, ratio.clamp(self.lowest, self.highest_when_negative), ratio.clamp(max=self.highest)
        )
        return -advantage * bounded


def sampled_token_opd_loss(
    student_logp: Tensor, teacher_logp: Tensor, valid_mask: Tensor | None = None, advantage_clip: float = 10.0
) -> tuple[Tensor, dict[str, float]]:
    """Return the mean policy-gradient loss whose advantage is the clipped log-probability of teacher minus student.

    Args:
        student_logp: log-probabilities of the sampled tokens, of any shape. Only these get a gradient.
        teacher_logp: the teacher's log-probabilities of the same tokens.
        valid_mask: nonzero on the tokens that count; None means all. The others may hold anything, NaN included.
        advantage_clip: the largest absolute advantage.

    Returns:
        The float32 loss, and statistics over the valid tokens.
    """
    if isinstance(advantage_clip, bool) or not isinstance(advantage_clip, Real) or not float(advantage_clip) > 0:
        raise OraRLError(f"advantage_clip must be a number above 0, not {advantage_clip!r}.")
    valid = torch.ones_like(student_logp, dtype=torch.bool) if valid_mask is None else valid_mask != 0
    for name, tensor in (("teacher_logp", teacher_logp), ("valid_mask", valid)):
        if tensor.shape != student_logp.shape:
            raise OraRLError(
                f"{name} has shape {tuple(tensor.shape)}, but student_logp has shape {tuple(student_logp.shape)}."
            )

    # The mask indexes and does not multiply, because 0 * NaN is NaN, in the value and in the gradient.
    student = student_logp[valid].float()
    teacher = teacher_logp.detach()[valid].float()
    if student.numel() == 0:
        raise OraRLError("There is no valid token to distil on: the batch is empty or valid_mask is all 0.")
    losses, stats = opd_token_losses(student, teacher, advantage_clip)
    return losses.mean(), stats


def share_chunks(student: Tensor, teacher_totals: Tensor, chunks: Tensor) -> Tensor:
    """Return the teacher's log-prob of each token, where the teacher gives one only for each chunk of tokens.

    With the totals `L_T` and `L_S`, a token with the log-prob `l` gets `l * L_T / L_S`. Its advantage is then
    `(L_T / L_S - 1) * l`, and a chunk's advantages sum to `L_T - L_S`. Where the student is sure of a whole chunk, so
    that `L_S` is 0, its tokens get equal shares. All arguments are (tokens,), and `chunks` counts from 0.
    """
    weights = student.clamp(max=-_SURE)
    return teacher_totals * weights / torch.zeros_like(weights).index_add(0, chunks, weights)[chunks]


def opd_token_losses(
    student: Tensor, teacher: Tensor, advantage_clip: float, ratio: ClippedRatio | None = None
) -> tuple[Tensor, dict[str, float]]:
    """Return each token's loss and their statistics, from the (tokens,) log-probabilities of at least one token.

    Pass `ratio` if the student has been updated since it sampled. The advantage then uses the old log-probabilities,
    and the loss is PPO's, which has the same gradient where the ratio is 1.
    """
    sampler = student.detach() if ratio is None else ratio.old_logp
    gap = teacher - sampler
    advantage = gap.clamp(-advantage_clip, advantage_clip)
    stats = {
        "advantage_mean": advantage.mean(),
        "advantage_std": advantage.std(correction=0),
        "advantage_positive_fraction": (advantage > 0).float().mean(),
        "advantage_clip_fraction": (gap.abs() > advantage_clip).float().mean(),
        "student_logp_mean": sampler.mean(),
        "teacher_logp_mean": teacher.mean(),
    }
    values = torch.stack(list(stats.values())).tolist()  # one transfer from the device
    losses = -advantage * student if ratio is None else ratio.losses(student, advantage)
    return losses, dict(zip(stats, values, strict=True))
