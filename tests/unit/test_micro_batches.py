"""How rows are shared out over micro-batches."""

import functools
import itertools
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import MistralConfig, Qwen3Config

from orarl.models.passes.micro_batches import (
    Footprint,
    MicroBatcher,
    describe_cut_groups,
    estimate_footprint,
    tokens_of_micro_batch,
)
from orarl.models.passes.packing import TokenRow, find_firsts, mark_if_alone, pack

# Of a model with the sizes of Qwen3-0.6B, whose logits take far more than a layer does.
SMALL = Qwen3Config(hidden_size=1024, intermediate_size=3072, num_hidden_layers=28, num_attention_heads=16)
SMALL.num_key_value_heads = 8
ROOMY = estimate_footprint(SMALL, trains=True, is_checkpointed=True)


def plain_rows(shapes):
    return [TokenRow(torch.full((prompt,), 5), torch.full((response,), token)) for prompt, response, token in shapes]


@given(
    st.lists(st.tuples(st.sampled_from([1, 7, 40]), st.integers(0, 20), st.integers(6, 7)), min_size=1, max_size=20),
    st.integers(1, 6),
    st.integers(0, 20),
    st.sampled_from([Footprint(), ROOMY]),
)
def test_micro_batches_hold_each_row_once_within_the_budget_in_any_number(shapes, size, more, footprint):
    rows = plain_rows(shapes)
    batcher = MicroBatcher(rows, budget := tokens_of_micro_batch(rows, size), footprint)
    batches = batcher.spread(count := min(len(batcher.batches) + more, len(rows)))
    assert (len(batches), sorted(itertools.chain(*batches))) == (count, list(range(len(rows))))
    assert all(batches)
    for batch in batches:
        packed = pack([rows[number] for number in batch])
        assert footprint.tokens(packed.input_ids.numel(), len(packed.places)) <= budget + 1e-9


def test_groups_are_packed_whole_and_one_of_short_answers_fits_where_one_row_did():
    rows = plain_rows((prompt, 4, token) for token in (6, 7, 8, 9) for prompt in (256, 255, 254, 253))
    assert [len(batch) for batch in MicroBatcher(rows, tokens_of_micro_batch(rows, 1), ROOMY).batches] == [4] * 4
    batcher = MicroBatcher(rows, tokens_of_micro_batch(rows, 4), ROOMY)
    assert [len(batch) for batch in batcher.batches] == [12, 4]
    assert [len({row % 4 for row in batch}) for batch in batcher.spread(4)] == [1] * 4


def test_the_logits_of_repeated_responses_count_although_they_are_computed_once():
    rows = plain_rows([(2, 50, 6)] * 8)
    assert [len(batch) for batch in MicroBatcher(rows, tokens_of_micro_batch(rows, 2), Footprint()).batches] == [2] * 4


def test_a_response_pays_only_for_the_part_of_its_prompt_that_its_window_covers():
    footprint = estimate_footprint(MistralConfig(), trains=True, is_checkpointed=True)
    short, at_the_window, longer = (footprint.tokens(0, 0, [length]) for length in (100, 4096, 9000))
    assert short < 5 < 100 < at_the_window == longer


def test_without_checkpointing_or_with_fused_kernels_there_is_little_room_to_borrow():
    assert ROOMY.in_layer < 0.6
    assert estimate_footprint(SMALL, trains=True, is_checkpointed=False).in_layer > 0.85
    assert estimate_footprint(SMALL, trains=True, is_checkpointed=True, has_logits=False).in_layer == 1


def test_the_size_that_the_warning_names_keeps_the_groups_whole_and_no_smaller_one_does():
    rows = [TokenRow(torch.full((100,), group), torch.full((40,), n)) for group in range(2) for n in range(5)]

    def batcher(size):
        return MicroBatcher(rows, tokens_of_micro_batch(rows, size), Footprint())

    warning = describe_cut_groups(batcher(1), "size", functools.partial(tokens_of_micro_batch, rows))
    assert (batcher(1).loses_the_gain, "2.3 times" in warning, warning.endswith("set size=3.")) == (True, True, True)
    assert (batcher(2).repeats > 1, batcher(3).repeats, batcher(3).loses_the_gain) == (True, 1, False)
    assert describe_cut_groups(batcher(1), "tokens").endswith("set tokens=300.")


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_pass_without_a_gradient_keeps_a_group_whole_in_the_memory_that_the_update_takes(is_checkpointed):
    options = {"is_checkpointed": is_checkpointed, "has_logits": False}
    reading, training = (estimate_footprint(SMALL, trains=trains, **options) for trains in (False, True))
    short, long = (plain_rows([(1000, response, token) for token in range(6, 10)]) for response in (16, 400))
    assert len(MicroBatcher(short, 1016, reading).batches) == 4
    assert MicroBatcher(short, 1016, reading, training).batches == [[0, 1, 2, 3]]
    assert (len(MicroBatcher(long, 1400, reading, training).batches) > 1) == is_checkpointed


def test_a_row_to_which_a_tool_returned_an_image_shares_its_prompt_with_no_other():
    config, media = SimpleNamespace(image_token_id=7), {"pixel_values": torch.ones(1)}
    rows = [TokenRow(torch.tensor([1, 2]), torch.tensor(own), media=media) for own in ([7, 3], [7, 4], [5], [6])]
    assert [first.prompt for first in find_firsts([mark_if_alone(row, config) for row in rows])] == [0, 1, 2, 2]
