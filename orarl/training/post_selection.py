"""Applies the post-selection correction to tensors or a `DataProto`, for trainers that select rows themselves."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orarl.algorithm.correction import PostSelectionReference, References, capture_references, correct_advantages
from orarl.algorithm.groups import Floats, Groups, as_column
from orarl.config import CorrectionConfig
from orarl.errors import OraRLError

DataProto = Any  # the class of verl or of EasyR1. Only its `batch` and `non_tensor_batch` are read.


def capture_pre_selection_references(
    data: DataProto, *, reward_key: str | None = None, group_key: str = "uid", oracle_key: str = "is_oracle_row"
) -> dict[Hashable, PostSelectionReference]:
    """Record each group's policy rows, after `advantages` are computed and before any row is dropped.

    `reward_key` defaults to `token_level_scores` (before any KL penalty), else `token_level_rewards`.
    """
    groups = _read_groups(data, group_key, oracle_key)
    if reward_key is None:
        reward_key = "token_level_scores" if "token_level_scores" in data.batch else "token_level_rewards"
    scores = groups.finite_column(reward_key, token_sum(*_read_tokens(data, reward_key)))
    references = capture_references(groups, _read_advantages(data, groups), scores)
    columns = references.policy_rms.tolist(), references.sigma_policy.tolist(), groups.policy.sizes.tolist()
    return {id_: PostSelectionReference(*values) for id_, *values in zip(groups.ids, *columns, strict=True)}


def correct_post_selection_group(
    active_advantages: Any,
    is_oracle_row: Any,
    *,
    reference: PostSelectionReference,
    config: CorrectionConfig | None = None,
    rms_match: bool | None = None,
    rms_min_scale: float | None = None,
    sigma_policy_floor: float | None = None,
    eps: float | None = None,
) -> tuple[Tensor, dict[str, float]]:
    """Correct one group's kept advantages, one per row. An option that is not None overrides `config`."""
    options = _override(
        config, rms_match=rms_match, rms_min_scale=rms_min_scale, sigma_policy_floor=sigma_policy_floor, eps=eps
    )
    before = as_column("active_advantages", active_advantages)
    group = Groups.from_rows([0] * len(before), is_oracle_row)
    correction = correct_advantages(group, group.finite_column("advantages", before), _stack([reference]), options)
    like = active_advantages if isinstance(active_advantages, Tensor) else torch.empty(0)
    return _as_tensor(correction.advantages, like), correction.means


def apply_post_selection_correction(
    data: DataProto,
    references: Mapping[Any, PostSelectionReference],
    *,
    config: CorrectionConfig | None = None,
    rms_match: bool | None = None,
    rms_min_scale: float | None = None,
    sigma_policy_floor: float | None = None,
    eps: float | None = None,
    group_key: str = "uid",
    oracle_key: str = "is_oracle_row",
) -> dict[str, float]:
    """Replace `data.batch["advantages"]` of the kept rows by their correction, and return its metrics."""
    options = _override(
        config, rms_match=rms_match, rms_min_scale=rms_min_scale, sigma_policy_floor=sigma_policy_floor, eps=eps
    )
    groups = _read_groups(data, group_key, oracle_key)
    groups.refuse(
        np.array([id_ not in references for id_ in groups.ids]),
        "has no reference: call capture_pre_selection_references on this batch before dropping rows",
    )
    stacked = _stack([references[id_] for id_ in groups.ids])
    correction = correct_advantages(groups, _read_advantages(data, groups), stacked, options)
    data.batch["advantages"] = spread_over_tokens(correction.advantages, *_read_tokens(data, "advantages"))
    return correction.metrics


def token_sum(values: Tensor, mask: Tensor) -> Floats:
    """Sum (rows, tokens) into (rows,). Whatever lies outside the mask is ignored, even NaN."""
    return torch.where(mask != 0, values.detach(), 0).sum(-1, dtype=torch.float64).cpu().numpy()


def spread_over_tokens(row_values: Floats, like: Tensor, mask: Tensor) -> Tensor:
    """Give each token its row's value, or 0 outside the mask, with the device and precision of `like`."""
    return torch.where(mask != 0, _as_tensor(row_values, like).unsqueeze(-1), 0)


def _as_tensor(values: Floats, like: Tensor) -> Tensor:
    return torch.as_tensor(values, dtype=like.dtype if like.is_floating_point() else torch.float32, device=like.device)


def _override(config: CorrectionConfig | None, **options: Any) -> CorrectionConfig:
    given = {name: value for name, value in options.items() if value is not None}
    return dataclasses.replace(config or CorrectionConfig(), **given)


def _stack(references: Sequence[PostSelectionReference]) -> References:
    return References(np.array([r.policy_rms for r in references]), np.array([r.sigma_policy for r in references]))


def _column(data: DataProto, part: str, key: str) -> Any:
    columns = getattr(data, part)
    present = [] if columns is None else sorted(columns.keys())
    if key not in present:
        raise OraRLError(f"data.{part} has no {key!r}; it has {present}.")
    return columns[key]


def _read_groups(data: DataProto, group_key: str, oracle_key: str) -> Groups:
    return Groups.from_rows(_column(data, "non_tensor_batch", group_key), _column(data, "non_tensor_batch", oracle_key))


def _read_tokens(data: DataProto, key: str) -> tuple[Tensor, Tensor]:
    values, mask = _column(data, "batch", key), _column(data, "batch", "response_mask")
    if values.ndim != 2 or values.shape != mask.shape:
        raise OraRLError(
            f"{key} and response_mask must both be (rows, response tokens), "
            f"but their shapes are {tuple(values.shape)} and {tuple(mask.shape)}."
        )
    return values, mask


def _read_advantages(data: DataProto, groups: Groups) -> Floats:
    values, mask = _read_tokens(data, "advantages")
    lengths = (mask != 0).sum(-1).clamp(min=1).cpu().numpy()
    return groups.finite_column("advantages", token_sum(values, mask) / lengths)
