"""The reductions in one process. tests/distributed runs them on several."""

import math

import pytest
import torch

from orarl import OraRLError, distributed_masked_mean, distributed_mean_max_min_std, masked_mean


def test_an_axis_without_a_valid_value_gives_0_and_a_masked_nan_no_gradient():
    values = torch.tensor([[1, math.nan, 3], [math.inf, 5, 6]], requires_grad=True)
    means = masked_mean(values, torch.tensor([[1, 0, 1], [0, 0, 0]]), axis=1)
    means.sum().backward()
    assert means.tolist() == [2, 0]
    assert values.grad.tolist() == [[0.5, 0, 0.5], [0, 0, 0]]


def test_a_mask_weighs_and_broadcasts_or_is_refused():
    values = torch.tensor([[1, 2], [3, 6]])
    assert masked_mean(values, torch.tensor([3.0, 1.0])) == 2.5
    with pytest.raises(OraRLError, match=r"mask has shape \(3,\), but the values \(2, 2\)"):
        masked_mean(values, torch.ones(3))


def test_without_a_process_group_the_one_process_is_all():
    values = torch.tensor([1.0, 2.0, 6.0], dtype=torch.bfloat16)
    assert distributed_masked_mean(values, values < 3) == 1.5
    statistics = distributed_mean_max_min_std(values)
    assert [value.item() for value in statistics] == pytest.approx([3, 6, 1, math.sqrt(7)], rel=0.01)
    assert {value.dtype for value in statistics} == {torch.bfloat16}
    assert distributed_mean_max_min_std(values[:1])[3] == 0
