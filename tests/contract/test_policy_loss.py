"""The loss `opd`, as verl's registry hands it out."""

import math

import pytest
import torch
from verl.trainer.ppo.core_algos import get_policy_loss_fn
from verl.utils.config import omega_conf_to_dataclass

from orarl import OraRLError, sampled_token_opd_loss
from orarl.config.objective import OpdSettings
from tests.verl_config import verl_config

OPD, PPO = get_policy_loss_fn("opd"), get_policy_loss_fn("vanilla")
OLD, STUDENT, TEACHER, ADVANTAGES = -3 * torch.rand(4, 4, 5, generator=torch.Generator().manual_seed(0))
MASK = torch.arange(5) < torch.tensor([[5], [2], [4], [1]])
IS_ORACLE = torch.tensor([False, True, False, False])
SAMPLED = MASK & ~IS_ORACLE[:, None]


@pytest.fixture
def actor():
    overrides = "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=1", "actor_rollout_ref.actor.clip_ratio_high=0.28"
    return omega_conf_to_dataclass(verl_config(*overrides).actor_rollout_ref.actor)


def assert_same(found, expected):
    """Both map the student's log-probs to a loss."""
    students = [STUDENT.clone().requires_grad_() for _ in range(2)]
    losses = found(students[0]), expected(students[1])
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(*pair) for pair in zip(losses, students, strict=True)))


def test_without_a_teacher_it_says_what_to_set(actor):
    with pytest.raises(OraRLError, match=r"\+orarl=opd algorithm.orarl.teacher.path=MODEL"):
        OPD(OLD, STUDENT, ADVANTAGES, MASK, "token-mean", actor, None)


def test_micro_batches_on_two_ranks_add_up_to_the_published_loss_without_the_oracle(actor):
    actor.global_batch_info.update(dp_size=2, batch_num_tokens=MASK.sum())
    teacher = TEACHER.masked_fill(~SAMPLED, math.nan)

    def row_by_row(student):
        options = {"config": actor, "sampled_tokens": int(SAMPLED.sum())}
        rows = zip(*(column.split(1) for column in (OLD, student, ADVANTAGES, MASK, teacher, IS_ORACLE)), strict=True)
        return sum(OPD(*usual, teacher_log_prob=t, is_oracle=o, **options)[0] for *usual, t, o in rows) / 2

    assert_same(row_by_row, lambda student: sampled_token_opd_loss(student, teacher, SAMPLED)[0])


def test_it_is_weight_times_opd_plus_task_weight_times_ppo(actor):
    options = {"is_oracle": IS_ORACLE, "settings": OpdSettings(weight=0.3, task_weight=2, advantage_clip=1)}
    assert_same(
        lambda s: OPD(OLD, s, ADVANTAGES, MASK, "token-mean", actor, None, TEACHER, **options)[0],
        lambda s: (
            0.3 * sampled_token_opd_loss(s, TEACHER, SAMPLED, 1)[0] + 2 * PPO(OLD, s, ADVANTAGES, MASK, config=actor)[0]
        ),
    )


def test_with_several_updates_it_is_verl_s_ppo_on_the_sampling_student_s_advantage(actor):
    assert_same(
        lambda s: OPD(OLD, s, ADVANTAGES, MASK, config=actor, teacher_log_prob=TEACHER, uses_ratio=True)[0],
        lambda s: PPO(OLD, s, TEACHER - OLD, MASK, config=actor)[0],
    )
