"""On-policy distillation (OPD) from a teacher's log-probabilities of the student's own tokens."""

from numbers import Real

import torch
from torch import Tensor

from orarl.errors import OraRLError


def sampled_token_opd_loss(
    student_logp: Tensor, teacher_logp: Tensor, valid_mask: Tensor | None = None, advantage_clip: float = 10.0
) -> tuple[Tensor, dict[str, float]]:
    """The policy gradient whose advantage is teacher minus student, clipped, averaged over all valid tokens.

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

    # Indexing, not multiplying by the mask: 0 * NaN is NaN, in the value and in the gradient.
    student, teacher = student_logp[valid].float(), teacher_logp.detach()[valid].float()
    if student.numel() == 0:
        raise OraRLError("There is no valid token to distil on: the batch is empty or valid_mask is all 0.")
    gap = teacher - student.detach()
    advantage = gap.clamp(-advantage_clip, advantage_clip)

    stats = {
        "advantage_mean": advantage.mean(),
        "advantage_std": advantage.std(correction=0),
        "advantage_positive_fraction": (advantage > 0).float().mean(),
        "advantage_clip_fraction": (gap.abs() > advantage_clip).float().mean(),
        "student_logp_mean": student.detach().mean(),
        "teacher_logp_mean": teacher.mean(),
    }
    values = torch.stack(list(stats.values())).tolist()  # one transfer from the device
    return -(advantage * student).mean(), dict(zip(stats, values, strict=True))
