"""Means and spreads over masks and over ranks, with the signatures of verl's functions of the same names.

They sum in float64, so that a large common offset costs no accuracy, and return the precision of their input.
`gather_objects` collects any other value from the ranks.
"""

import math
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from orarl.errors import OraRLError

Axis = int | tuple[int, ...] | None
T = TypeVar("T")


def masked_mean(values: Tensor, mask: Tensor, axis: Axis = None) -> Tensor:
    """Return the mean weighted by `mask`, or 0 if the mask is all 0. Values under a 0 are ignored, NaN included."""
    return _divide(*_weighted_sums(values, mask, axis)).to(_float_type(values))


def distributed_masked_mean(
    local_tensor: Tensor, local_mask: Tensor, *, group: "dist.ProcessGroup | None" = None
) -> Tensor:
    """Return the `masked_mean` of all ranks' values. Every rank of `group` must call it, even without values.

    Each rank's values get their own share of the gradient.
    """
    sums = torch.stack(_weighted_sums(local_tensor, local_mask, None))
    if _is_distributed():
        dist.all_reduce(sums.detach(), group=group)  # in place, so that `sums` keeps its graph
    return _divide(*sums.unbind()).to(_float_type(local_tensor))


@torch.no_grad()
def distributed_mean_max_min_std(
    local_tensor: Tensor,
    compute_max: bool = True,
    compute_min: bool = True,
    compute_std: bool = True,
    *,
    group: "dist.ProcessGroup | None" = None,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Return statistics of all ranks' values, with None for those not asked for. A rank's tensor may be empty.

    The standard deviation divides by count - 1, and is 0 for one value. With no value on any rank, all are NaN.
    """
    values = local_tensor.double().flatten()
    if len(values):
        squares = (values - values.mean()).square().sum()
        summary = torch.stack([values.new_tensor(len(values)), values.sum(), squares, values.max(), values.min()])
    else:
        summary = values.new_tensor([0, 0, 0, -math.inf, math.inf])
    # They are gathered and not reduced, because a collective maximum keeps or loses a NaN by the order of the ranks.
    summaries = [summary]
    if _is_distributed():
        summaries = [torch.empty_like(summary) for _ in range(dist.get_world_size(group))]
        dist.all_gather(summaries, summary, group=group)
    counts, sums, squares, highest, lowest = torch.stack(summaries).unbind(1)

    count = counts.sum()
    mean = sums.sum() / count
    squares = squares + counts * (_divide(sums, counts) - mean).square()  # now around the mean of all ranks
    std = (squares.sum() / (count - 1).clamp(min=1)).sqrt()
    extremes = torch.where(count > 0, torch.stack([highest.max(), lowest.min()]), math.nan)
    mean, maximum, minimum, std = torch.stack([mean, *extremes, std]).to(_float_type(local_tensor))
    return mean, maximum if compute_max else None, minimum if compute_min else None, std if compute_std else None


def _weighted_sums(values: Tensor, mask: Tensor, axis: Axis) -> tuple[Tensor, Tensor]:
    try:
        values, mask = torch.broadcast_tensors(values, mask)
    except RuntimeError:
        raise OraRLError(f"The mask has shape {tuple(mask.shape)}, but the values {tuple(values.shape)}.") from None
    weights = mask.double()
    # A product alone would not do, because 0 * NaN is NaN, in the value and in the gradient.
    return (torch.where(mask != 0, values, 0) * weights).sum(axis), weights.sum(axis)


def _divide(total: Tensor, weight: Tensor) -> Tensor:
    return total / torch.where(weight == 0, 1, weight)


def _float_type(values: Tensor) -> torch.dtype:
    return values.dtype if values.is_floating_point() else torch.get_default_dtype()


def gather_objects(own: T, group: "dist.ProcessGroup | None" = None) -> list[T]:
    """Return the list of all ranks' objects, on every rank."""
    everyone: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, own, group)
    return everyone


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()
