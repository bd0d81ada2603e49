"""The estimator `orarl` and the policy loss `opd` in verl's registries, for custom trainers.

Our own trainers make the plan at an earlier stage, and compute the objective in their worker.
"""

import warnings
from typing import Any

import numpy as np
from torch import Tensor

from orarl.algorithm.plan import plan_step
from orarl.config import PREFIX, read_settings
from orarl.config.objective import OpdSettings
from orarl.errors import OraRLError
from orarl.losses.opd import ClippedRatio, opd_token_losses
from orarl.training.post_selection import spread_over_tokens, token_sum

_ALONE = OpdSettings(weight=1, task_weight=0)


def compute_orarl_advantage(
    token_level_rewards: Tensor,
    response_mask: Tensor,
    index: Any,
    config: Any = None,
    is_oracle: Any = None,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """Return (advantages, returns): `plan_step`'s advantages on the tokens of kept rows, and 0 elsewhere.

    `config` is verl's `algorithm` section; `index` holds each row's group, and `is_oracle` marks the oracles.
    """
    rewards = token_sum(token_level_rewards, response_mask)
    if is_oracle is None:
        warnings.warn("The orarl estimator was given no is_oracle, so every group trains without one.", stacklevel=2)
        is_oracle = np.zeros(len(rewards), bool)
    settings = read_settings(None if config is None else config.get("orarl", None))
    plan = plan_step(rewards, index, is_oracle, settings.method)
    per_row = np.zeros(len(rewards))
    per_row[plan.keep] = plan.advantages
    advantages = spread_over_tokens(per_row, token_level_rewards, response_mask)
    return advantages, advantages


def compute_opd_loss(
    old_log_prob: Tensor,
    log_prob: Tensor,
    advantages: Tensor,
    response_mask: Tensor,
    loss_agg_mode: str = "token-mean",
    config: Any = None,
    rollout_is_weights: Tensor | None = None,
    teacher_log_prob: Tensor | None = None,
    *,
    is_oracle: Tensor | None = None,
    sampled_tokens: int | None = None,
    uses_ratio: bool = False,
    settings: OpdSettings = _ALONE,
) -> tuple[Tensor, dict[str, float]]:
    """Return one micro-batch's `weight` · OPD + `task_weight` · clipped PPO, and its statistics.

    The first arguments are verl's usual ones, and `loss_agg_mode` applies only to PPO. The others are:
        teacher_log_prob: (rows, tokens), like `log_prob`.
        is_oracle: (rows,), true on rows that the student did not sample.
        sampled_tokens: the valid tokens outside those rows, over all ranks and micro-batches of the update.
        uses_ratio: whether the student may have moved since `old_log_prob`.
    """
    from verl.trainer.ppo.core_algos import get_policy_loss_fn  # our loss is registered while that module loads

    if teacher_log_prob is None:
        raise OraRLError(
            "The policy loss `opd` was given no teacher's log-probs. Launch verl.trainer.main_ppo with +orarl=opd "
            f"{PREFIX}.teacher.path=MODEL, or pass teacher_log_prob."
        )
    sizes = getattr(config, "global_batch_info", {})
    valid = response_mask.bool() if is_oracle is None else response_mask.bool() & ~is_oracle.bool()[:, None]
    if sampled_tokens is None:
        if sizes.get("batch_num_tokens") is not None and is_oracle is not None:
            raise OraRLError("The policy loss `opd` needs sampled_tokens beside is_oracle: verl's count has oracles.")
        sampled_tokens = sizes.get("batch_num_tokens") or int(valid.sum())

    student = log_prob[valid].float()
    losses = student  # if no token is valid, this sums to 0 and still has a gradient
    metrics = {}
    if len(student):
        ratio = clipped_ratio(old_log_prob[valid].float(), config) if uses_ratio else None
        teacher = teacher_log_prob.detach()[valid].float()
        losses, stats = opd_token_losses(student, teacher, settings.advantage_clip, ratio)
        if rollout_is_weights is not None:
            losses = losses * rollout_is_weights[valid]
        metrics = {f"opd/{name}": value for name, value in stats.items()} | {"opd/loss": losses.mean().item()}
    loss = settings.weight * losses.sum() * (sizes.get("dp_size", 1) / max(sampled_tokens, 1))  # FSDP averages ranks

    if settings.task_weight:
        task_loss, task_metrics = get_policy_loss_fn("vanilla")(
            old_log_prob, log_prob, advantages, response_mask, loss_agg_mode, config, rollout_is_weights
        )
        loss = loss + settings.task_weight * task_loss
        metrics |= task_metrics
    return loss, metrics


def clipped_ratio(old_logp: Tensor, config: Any) -> ClippedRatio:
    low = config.clip_ratio if config.clip_ratio_low is None else config.clip_ratio_low
    high = config.clip_ratio if config.clip_ratio_high is None else config.clip_ratio_high
    return ClippedRatio(old_logp, 1 - low, 1 + high, config.clip_ratio_c)
