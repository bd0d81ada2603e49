"""What EasyR1's packed rows and sequence parallelism need of FlashAttention, in plain torch."""

import torch
from einops import rearrange
from torch.distributed.nn.functional import all_reduce
from transformers import AttentionInterface
from verl.utils.ulysses import get_ulysses_sequence_parallel_group

NAME = "packed_rows"


def attend(module, query, key, value, attention_mask, scaling, position_ids, **_):
    """A packed row begins where the position ids start again. Each rank answers its own slice of the queries."""
    own = slice(None)
    if (group := get_ulysses_sequence_parallel_group()) is not None:
        own = slice(group.rank() * query.shape[2], (group.rank() + 1) * query.shape[2])
        key, value, position_ids = gather(key, 2, group), gather(value, 2, group), gather(position_ids, 1, group)
    row = (position_ids[0] == 0).cumsum(0)
    mask = (row[:, None] == row).tril()[own]
    output = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scaling, enable_gqa=True)
    return output.transpose(1, 2), None


def gather(part, axis, group):
    """Sum the ranks' padded slices, because the backward pass of torch's `all_gather` scrambles strides on gloo."""
    slices = [part if rank == group.rank() else torch.zeros_like(part) for rank in range(group.size())]
    return all_reduce(torch.cat(slices, axis), group=group)


def unpad_input(values, mask):
    places = mask.flatten().nonzero()[:, 0]
    return values.flatten(end_dim=1)[places], places


def pad_input(hidden_states, indices, batch, seqlen):
    return hidden_states.new_zeros(batch * seqlen, 1).index_copy(0, indices, hidden_states).view(batch, seqlen, 1)


def install(actor_module):
    vars(actor_module).update(unpad_input=unpad_input, pad_input=pad_input, rearrange=rearrange)
    actor_module.index_first_axis = torch.Tensor.__getitem__


AttentionInterface.register(NAME, attend)
