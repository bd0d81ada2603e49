"""The estimator `orarl` in verl's registry, for custom trainers. Our own trainers make the plan at an earlier stage."""

import warnings
from typing import Any

import numpy as np
from torch import Tensor

from orarl.algorithm.plan import plan_step
from orarl.config import read_settings
from orarl.training.post_selection import spread_over_tokens, token_sum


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
