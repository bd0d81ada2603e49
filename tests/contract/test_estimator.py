"""The estimator as a trainer that knows only verl's registry meets it."""

import numpy as np
import pytest
import torch
from verl import DataProto
from verl.trainer.ppo.core_algos import get_adv_estimator_fn
from verl.trainer.ppo.ray_trainer import compute_advantage

from tests.plain_plan import plain_plan
from tests.verl_config import verl_config

REWARDS = [0.1, 0.9, 1.0, 0.4, 0.2, 0.3]
MASK = torch.tensor([[1, 1, 0], [1, 0, 0], [1, 1, 1]] * 2)
TOKEN_REWARDS = torch.tensor(REWARDS)[:, None] * torch.tensor([1, 0, 0])
UIDS = np.array(["a"] * 6, object)


def expected(is_oracle, **settings):
    kept = plain_plan(REWARDS, UIDS, is_oracle, **settings)
    return torch.tensor([kept.get(row, 0.0) for row in range(6)])[:, None] * MASK


def test_kept_rows_get_the_plan_s_advantages_and_the_others_none():
    is_oracle = [reward == 1 for reward in REWARDS]
    config = verl_config("++algorithm.orarl.keep_negative=1").algorithm
    advantages, returns = get_adv_estimator_fn("orarl")(
        token_level_rewards=TOKEN_REWARDS, response_mask=MASK, index=UIDS, config=config, is_oracle=is_oracle
    )
    torch.testing.assert_close(advantages, expected(is_oracle, keep_negative=1))
    assert torch.equal(advantages, returns)
    assert advantages.any(dim=1).sum() == 3


def test_verl_s_own_call_works_and_warns_that_it_brings_no_oracle():
    data = DataProto.from_dict({"token_level_rewards": TOKEN_REWARDS, "response_mask": MASK}, {"uid": UIDS})
    with pytest.warns(UserWarning, match="no is_oracle"):
        data = compute_advantage(data, "orarl", config=verl_config().algorithm)
    torch.testing.assert_close(data.batch["advantages"], expected([False] * 6))
