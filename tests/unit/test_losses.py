import math

import pytest
import torch

from orarl import OraRLError, response_token_logps, sampled_token_opd_loss


def test_opd_value_gradient_and_statistics():
    student = torch.tensor([[-2.0, -1.0, -5.0]], requires_grad=True)
    teacher = torch.tensor([[-1.0, -3.0, -1.0]], requires_grad=True)
    loss, stats = sampled_token_opd_loss(student, teacher, advantage_clip=2)  # advantages 1, -2 and 2 (clipped)
    loss.backward()
    assert loss.item() == pytest.approx(10 / 3)
    assert student.grad[0].tolist() == pytest.approx([-1 / 3, 2 / 3, -2 / 3])
    assert teacher.grad is None
    assert stats["advantage_clip_fraction"] == pytest.approx(1 / 3)
    assert stats["advantage_std"] == pytest.approx(math.sqrt(26) / 3)


@pytest.mark.parametrize("junk", [math.nan, -math.inf, math.inf])
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.uint8, torch.float32])
def test_opd_ignores_whatever_lies_under_the_mask(junk, dtype):
    student = torch.tensor([[-2.0, junk], [junk, -1.0]], requires_grad=True)
    teacher = torch.tensor([[-1.0, -1.0], [junk, -4.0]])
    loss, stats = sampled_token_opd_loss(student, teacher, torch.eye(2).to(dtype))
    loss.backward()
    assert loss.item() == -0.5
    assert student.grad.tolist() == [[-0.5, 0], [0, 1.5]]
    assert all(map(math.isfinite, stats.values()))


def test_opd_computes_in_float32():
    student = torch.full((1, 999), -1.0, dtype=torch.bfloat16)
    loss, _ = sampled_token_opd_loss(student, torch.full((1, 999), -0.001))
    assert loss.dtype == torch.float32
    assert loss.item() == pytest.approx(0.999)


@pytest.mark.parametrize("clip", [0, -1.0, math.nan, None, "10"])
def test_opd_refuses_a_clip_that_is_not_positive(clip):
    with pytest.raises(OraRLError, match="advantage_clip"):
        sampled_token_opd_loss(torch.zeros(2), torch.zeros(2), advantage_clip=clip)


@pytest.mark.parametrize(
    ("teacher", "mask", "message"),
    [
        (torch.zeros(1, 3), None, "teacher_logp has shape"),
        (torch.zeros(2, 3), torch.ones(3), "valid_mask has shape"),
        (torch.zeros(2, 3), torch.zeros(2, 3), "no valid token"),
    ],
)
def test_opd_refuses_bad_tensors(teacher, mask, message):
    with pytest.raises(OraRLError, match=message):
        sampled_token_opd_loss(torch.zeros(2, 3), teacher, mask)


def test_each_response_token_is_read_at_the_position_before_it():
    probabilities = torch.tensor([[[0.5, 0.5], [0.1, 0.9], [0.2, 0.8], [0.3, 0.7]]])
    logits = (probabilities.log() + 5).requires_grad_()
    logps = response_token_logps(logits, torch.tensor([[1, 0]]), response_start=2)
    logps.sum().backward()
    assert logps.exp()[0].tolist() == pytest.approx([0.9, 0.2])
    assert logits.grad[0, :, 0].tolist() == pytest.approx([0, -0.1, 0.8, 0], abs=1e-6)


def test_half_precision_logits_give_float32_log_probs():
    logits = torch.randn(2, 4, 1000, generator=torch.Generator().manual_seed(0)).bfloat16()
    ids = torch.tensor([[1, 2, 3], [4, 5, 6]])
    torch.testing.assert_close(
        response_token_logps(logits, ids, 1), response_token_logps(logits.double(), ids, 1).float()
    )


@pytest.mark.parametrize(
    ("ids", "start", "message"),
    [
        ([[0, 1]], 0, "response_start"),
        ([[0, 1]], 4, "need logits at 5 positions"),
        ([[0, -100]], 1, "integers from 0 to 2"),
        ([[0], [1]], 1, "shapes"),
    ],
)
def test_log_probs_refuse_bad_arguments(ids, start, message):
    with pytest.raises(OraRLError, match=message):
        response_token_logps(torch.zeros(1, 4, 3), torch.tensor(ids), start)
