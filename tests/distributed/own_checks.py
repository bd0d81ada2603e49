"""Our reductions and losses on several ranks. These need only torch."""

import math

import pytest
import torch
import torch.distributed as dist

from orarl import (
    distributed_masked_mean,
    distributed_mean_max_min_std,
    masked_mean,
    response_token_logps,
    sampled_token_opd_loss,
)


def random_values(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def statistics(values):
    values = values.double()
    return [value.item() for value in (values.mean(), values.max(), values.min(), values.std())]


def check_nan_counts_only_under_the_mask(rank):
    values = torch.tensor([1, 2, math.nan, 4])
    for mask, expected in (([1, 0, 0, 1], 2.5), ([1, 0, 1, 0], math.nan)):
        mask = torch.tensor(mask)
        whole = masked_mean(values.to(rank.device), mask.to(rank.device))
        shared = distributed_masked_mean(rank.share(values), rank.share(mask))
        assert [whole.item(), shared.item()] == pytest.approx([expected] * 2, nan_ok=True)
    assert all(value.isnan() for value in distributed_mean_max_min_std(rank.share(values)))


def check_the_statistics_are_those_of_all_values(rank):
    values = random_values(11, 3)
    assert [v.item() for v in distributed_mean_max_min_std(rank.share(values))] == pytest.approx(statistics(values))
    assert distributed_mean_max_min_std(rank.share(values), False, False, False)[1:] == (None, None, None)
    assert distributed_mean_max_min_std(rank.share(torch.tensor([1, 2, 3])))[3] == 1  # divided by count - 1


def check_a_rank_with_nothing_valid_changes_nothing(rank):
    values = torch.tensor([-3.0, -5.0], device=rank.device)
    is_last = rank.number == rank.count - 1
    for local in (values[:0], torch.full_like(values, math.nan)):
        local = values if is_last else local
        assert distributed_masked_mean(local, torch.full_like(local, is_last, dtype=torch.bool)) == -4
    found = distributed_mean_max_min_std(values if is_last else values[:0])
    assert [value.item() for value in found] == pytest.approx(statistics(values))
    assert distributed_masked_mean(values, torch.zeros_like(values)) == 0
    assert all(value.isnan() for value in distributed_mean_max_min_std(values[:0]))


def check_a_large_offset_costs_no_accuracy(rank):
    for values in (random_values(4001) + 1e6, random_values(4001).double() + 1e12):
        mean, _, _, std = distributed_mean_max_min_std(rank.share(values))
        offset = round(values[0].item(), -5)
        expected_mean, _, _, expected_std = statistics(values.double() - offset)
        resolution = 2 * offset * torch.finfo(values.dtype).eps
        assert std.item() == pytest.approx(expected_std, rel=1e-5)
        assert mean.item() - offset == pytest.approx(expected_mean, abs=resolution)
        masked = distributed_masked_mean(rank.share(values), rank.share(torch.ones(4001)))
        assert masked.item() - offset == pytest.approx(expected_mean, abs=resolution)
    many = torch.ones(3000, dtype=torch.bfloat16)  # bfloat16 cannot count past 256
    assert distributed_masked_mean(rank.share(3 * many), rank.share(many)) == 3


def check_a_group_sees_only_its_own_ranks(rank):
    group, _ = dist.new_subgroups(min(2, rank.count))
    members, value = dist.get_process_group_ranks(group), torch.tensor([float(rank.number)], device=rank.device)
    assert distributed_masked_mean(value, torch.ones_like(value), group=group) == sum(members) / len(members)
    assert distributed_mean_max_min_std(value, group=group)[1] == max(members)


def check_the_ranks_shares_of_the_opd_loss_make_the_whole(rank):
    logits, teacher = random_values(7, 9, 13).requires_grad_(), -3 * random_values(7, 5, seed=1).abs()
    tokens, valid = (random_values(7, 5, seed=2).abs() * 4).long(), random_values(7, 5, seed=3) > -0.5
    whole, _ = sampled_token_opd_loss(response_token_logps(logits, tokens, 4), teacher, valid, advantage_clip=2)
    whole.backward()

    local = rank.share(logits.detach()).requires_grad_()
    student = response_token_logps(local, rank.share(tokens), 4)
    loss, _ = sampled_token_opd_loss(student, rank.share(teacher), rank.share(valid), advantage_clip=2)
    pooled = distributed_masked_mean(loss, rank.share(valid).sum())
    pooled.backward()
    assert pooled.item() == pytest.approx(whole.item(), rel=1e-5)
    torch.testing.assert_close(local.grad, rank.share(logits.grad), rtol=1e-5, atol=1e-7)
