"""How kept rows are dealt to ranks and micro-batches, with verl's own partitioning."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from verl import DataProto
from verl.utils import seqlen_balancing
from verl.utils.seqlen_balancing import prepare_dynamic_batch, restore_dynamic_batch

from orarl import OraRLConfig, plan_step
from orarl.training.placement import SharedRows, Split, place_rows
from orarl.training.post_selection import spread_over_tokens

splits = st.builds(Split, st.integers(1, 8), st.integers(1, 3))
seeds = st.integers(0, 2**32 - 1)


def divides(rows, split, micro_batch=1):
    return rows % (split.ranks * split.micro_batch_group * micro_batch) == 0


@given(st.integers(1, 1000), splits, st.integers(1, 64))
def test_sizes_divide_and_stay_as_close_to_the_user_s_as_they_can(rows, split, limit):
    size = split.padded(rows)
    assert [n for n in range(rows, size + 1) if divides(n, split)] == [size]
    assert split.micro_batch(limit, size) == max(n for n in range(1, limit + 1) if divides(size, split, n))


@given(st.lists(st.integers(1, 12), min_size=1, max_size=4), splits, st.booleans(), seeds)
def test_an_update_holds_its_own_rows_once_on_any_ranks(sizes, split, balance, seed):
    random = np.random.default_rng(seed)
    lengths = random.integers(1, 500, 2 * sum(sizes))
    updates = np.split(random.permutation(len(lengths))[: sum(sizes)], np.cumsum(sizes)[:-1])
    placement = place_rows(seqlen_balancing, updates, lengths, split, balance)
    rows, is_padding = (
        column.reshape(split.ranks, len(updates), -1) for column in (placement.rows, placement.is_padding)
    )
    for number, update in enumerate(updates):
        assert sorted(rows[:, number][~is_padding[:, number]]) == sorted(update)
    assert rows[:, 0].size == placement.update_size == split.padded(max(sizes))
    assert placement.metrics["global_seqlen/mean"] * split.ranks == pytest.approx(
        lengths[np.concatenate(updates)].sum()
    )


@given(st.lists(st.integers(1, 9), min_size=1, max_size=12), st.integers(1, 5), st.booleans(), seeds)
def test_shared_groups_stay_whole_where_each_rank_gets_one(sizes, ranks, balance, seed):
    random = np.random.default_rng(seed)
    group = random.permutation(np.repeat(range(len(sizes)), sizes))
    prompts = random.integers(1, 5000, len(sizes))[group]
    lengths = prompts + random.integers(1, 500, len(group))
    placement = place_rows(
        seqlen_balancing, [np.arange(len(group))], lengths, Split(ranks), balance, SharedRows(group, prompts)
    )
    shares = [
        rows[~pads]
        for rows, pads in zip(*(c.reshape(ranks, -1) for c in (placement.rows, placement.is_padding)), strict=True)
    ]
    assert sorted(np.concatenate(shares)) == list(range(len(group)))
    assert sum(len(set(group[share])) for share in shares) == len(sizes) or len(sizes) < ranks
    for share, rows in zip(shares, placement.rows.reshape(ranks, -1), strict=True):  # padding then costs nothing
        assert set(rows) == set(share) or not len(share)


def test_ranks_are_balanced_by_what_they_compute():
    """By their rows' lengths, the first group would outweigh all the others."""
    group, prompts = np.repeat(range(4), 4), np.repeat([1000, 10, 10, 10], 4)
    lengths = prompts + np.repeat([1, 250, 250, 250], 4)
    placement = place_rows(seqlen_balancing, [np.arange(16)], lengths, Split(2), True, SharedRows(group, prompts))
    assert (placement.update_size, placement.is_padding.sum()) == (16, 0)
    prompts[:4], lengths[:4] = 3000, 3001
    placement = place_rows(seqlen_balancing, [np.arange(16)], lengths, Split(2), True, SharedRows(group, prompts))
    assert sorted(sorted(set(share)) for share in group[placement.rows].reshape(2, -1).tolist()) == [[0], [1, 2, 3]]


def test_balancing_evens_out_the_ranks():
    lengths, updates = np.array([100, 90, 10, 20]), [np.arange(4)]
    loads = [
        place_rows(seqlen_balancing, updates, lengths, Split(2), flag).metrics["global_seqlen/balanced_max"]
        for flag in (False, True)
    ]
    assert loads == [190, 110]


@settings(max_examples=60)
@given(st.integers(1, 5), st.integers(3, 8), st.integers(16, 80), seeds)
def test_dynamic_batching_puts_every_kept_row_back_with_its_advantage_and_oracle_flag(groups, n, budget, seed):
    random, width = np.random.default_rng(seed), 8
    is_oracle = np.tile(np.arange(n + 1) == n, groups)
    plan = plan_step(random.random(len(is_oracle)), np.repeat(range(groups), n + 1), is_oracle, OraRLConfig())
    left, right = torch.tensor(random.integers(0, width, (2, len(is_oracle), 1)))
    places = torch.arange(2 * width)
    mask = ((places >= left) & (places < 2 * width - right)).long()
    columns = {"input_ids": torch.tensor(random.integers(1, 1000, mask.shape)) * mask, "attention_mask": mask}
    kept = DataProto.from_dict(columns, {"is_oracle": is_oracle}).select_idxs(plan.keep)
    response_mask = kept.batch["attention_mask"][:, width:]
    kept.batch["advantages"] = spread_over_tokens(plan.advantages, torch.empty(0), response_mask)

    parts, order = prepare_dynamic_batch(kept, max_token_len=budget)
    assert all(part.batch["attention_mask"].sum() <= budget for part in parts)
    shuffled = DataProto.concat(parts)
    assert torch.equal(restore_dynamic_batch(shuffled.batch["input_ids"], order), columns["input_ids"][plan.keep])
    advantages = restore_dynamic_batch(shuffled.batch["advantages"], order)
    assert (advantages.sum(1) / response_mask.sum(1)).tolist() == pytest.approx(plan.advantages, abs=1e-6)
    flags = restore_dynamic_batch(torch.tensor(shuffled.non_tensor_batch["is_oracle"]), order)
    assert flags.tolist() == is_oracle[plan.keep].tolist()
