"""The capture and correction functions, on verl's real DataProto."""

import dataclasses

import numpy as np
import pytest
import torch
from verl import DataProto

from orarl import (
    CorrectionConfig,
    OraRLConfig,
    OraRLError,
    PostSelectionReference,
    apply_post_selection_correction,
    capture_pre_selection_references,
    correct_post_selection_group,
    plan_step,
)
from tests.plain_plan import plain_plan

REWARDS = [0.9, 0.0, 0.3, 0.0, 0.6, 0.0, 0.0, 0.0, 0.2, 1.0, 1.0]
UIDS = list("ababababaab")
IS_ORACLE = [False] * 9 + [True] * 2
PLAN = plan_step(REWARDS, UIDS, IS_ORACLE, OraRLConfig())


@pytest.fixture
def data():
    """Two interleaved groups of ragged responses, with NaN under the mask."""
    mask = torch.arange(3) <= (torch.arange(len(REWARDS)) % 3).unsqueeze(1)
    rewards = torch.zeros(mask.shape)
    rewards[:, 0] = torch.tensor(REWARDS)
    advantages = torch.tensor(PLAN.advantages_before_selection).float().unsqueeze(1).expand(mask.shape)
    tensors = {"token_level_rewards": rewards, "advantages": advantages}
    return DataProto.from_dict(
        {"response_mask": mask.long(), **{key: value.masked_fill(~mask, torch.nan) for key, value in tensors.items()}},
        {"uid": np.array(UIDS, object), "is_oracle_row": np.array(IS_ORACLE)},
    )


def test_capture_then_correct_equals_plan_step(data):
    references = capture_pre_selection_references(data)
    assert dataclasses.astuple(references["b"]) == (0, 0, 4)
    assert references["a"].sigma_policy == pytest.approx(np.std([0.9, 0.3, 0.6, 0.0, 0.2], ddof=1))

    kept = data.select_idxs(PLAN.keep)
    metrics = apply_post_selection_correction(kept, references)
    planned = plain_plan(REWARDS, UIDS, IS_ORACLE)
    expected = torch.tensor(list(planned.values())).unsqueeze(1) * kept.batch["response_mask"]
    torch.testing.assert_close(kept.batch["advantages"], expected)
    assert metrics == pytest.approx({k: v for k, v in PLAN.metrics.items() if "post_selection" in k}, abs=1e-6)


def test_scores_before_the_kl_penalty_are_preferred(data):
    data.batch["token_level_scores"] = torch.zeros_like(data.batch["token_level_rewards"])
    assert capture_pre_selection_references(data)["a"].sigma_policy == 0
    assert capture_pre_selection_references(data, reward_key="token_level_rewards")["a"].sigma_policy > 0.3


def test_other_column_names(data):
    expected = capture_pre_selection_references(data)
    data.non_tensor_batch = {"prompt": np.array(UIDS), "gold": np.array(IS_ORACLE, int)}
    assert capture_pre_selection_references(data, group_key="prompt", oracle_key="gold") == expected
    with pytest.raises(OraRLError, match="has no 'uid'"):
        capture_pre_selection_references(data)


def test_a_group_without_a_reference_is_named_and_nothing_changes(data):
    before = data.batch["advantages"]
    with pytest.raises(OraRLError, match="Group 'b' has no reference"):
        apply_post_selection_correction(data, {"a": PostSelectionReference(1, 1, 5)})
    assert data.batch["advantages"] is before


def test_a_negative_oracle_is_projected_to_zero():
    advantages = torch.tensor([0.9, 0.0, 0.3, 0.0], requires_grad=True)
    corrected, metrics = correct_post_selection_group(
        advantages, [0, 0, 0, 1], reference=PostSelectionReference(1.0, 0.5, 8)
    )
    assert corrected.tolist() == pytest.approx([0.5, -0.4, -0.1, 0])
    assert not corrected.requires_grad
    assert (metrics["oracle_sign_projection"], metrics["rms_scale"]) == (1, 1)


@pytest.mark.parametrize(
    ("options", "scale"),
    [
        ({}, 0.25),
        ({"rms_min_scale": 0.0}, 0.1),
        ({"config": CorrectionConfig(rms_match=False)}, 1),
        ({"config": CorrectionConfig(rms_match=False, rms_min_scale=0.5), "rms_match": True}, 0.5),
        ({"sigma_policy_floor": 0.6}, 1),
    ],
)
def test_options_override_the_config(options, scale):
    corrected, _ = correct_post_selection_group(
        [-1.0, 1.0], [False, True], reference=PostSelectionReference(0.1, 0.5, 8), **options
    )
    assert corrected.tolist() == pytest.approx([-scale, scale], abs=1e-6)
