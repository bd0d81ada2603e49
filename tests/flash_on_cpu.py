"""CPU definitions of torch's FlashAttention operators for a GPU, so that our calls of them run without one.

They follow the algorithm's paper: the backward pass trusts the output and the log of the denominator that it is given.
"""

import contextlib
import itertools

import torch


def sequences(query, key, value, queries, keys, is_causal, scale, window_size_left=None, window_size_right=None, **_):
    """For each: the places of its queries and of its keys, its scores, and its states as (heads, tokens, size)."""
    for own, seen in zip(*(itertools.pairwise(bounds.tolist()) for bounds in (queries, keys)), strict=True):
        own, seen, repeats = slice(*own), slice(*seen), query.shape[1] // key.shape[1]
        q = query[own].double().transpose(0, 1)
        k, v = (states[seen].double().repeat_interleave(repeats, 1).transpose(0, 1) for states in (key, value))
        scores = scale * q @ k.mT
        if is_causal or window_size_right == 0:  # the last query stands at the last key
            scores += torch.full_like(scores, -torch.inf).triu(1 + k.shape[1] - q.shape[1])
        if window_size_left is not None and window_size_left >= 0:
            scores += torch.full_like(scores, -torch.inf).tril(k.shape[1] - q.shape[1] - window_size_left - 1)
        yield own, seen, scores, (q, k, v)


def require_what_the_kernel_does(states, queries, keys, most_queries, most_keys, dropout):
    assert {each.dtype for each in states} in ({torch.bfloat16}, {torch.float16})
    assert all(each.dim() == 3 and each.stride(-1) == 1 for each in states)
    assert (queries.dtype, keys.dtype, dropout) == (torch.int32, torch.int32, 0)
    assert (queries[-1], keys[-1]) == (len(states[0]), len(states[1]))
    assert most_queries >= queries.diff().max()
    assert most_keys >= keys.diff().max()


def forward(query, key, value, queries, keys, most_queries, most_keys, dropout, is_causal, debug, *, scale, **more):
    require_what_the_kernel_does((query, key, value), queries, keys, most_queries, most_keys, dropout)
    output, log_total = torch.empty_like(query), torch.empty(query.shape[1], len(query))
    for own, _, scores, (_, _, v) in sequences(query, key, value, queries, keys, is_causal, scale, **more):
        output[own], log_total[:, own] = (scores.softmax(-1) @ v).transpose(0, 1), scores.logsumexp(-1)
    return output, log_total, torch.empty(2, dtype=torch.uint64), torch.empty(0), torch.empty(0)


def backward(upstream, query, key, value, output, log_total, *others, scale, **more):
    *sizes, is_causal, _, _ = others
    require_what_the_kernel_does((query, key, value, upstream, output), *sizes)
    assert (log_total.dtype, log_total.is_contiguous()) == (torch.float32, True)
    of_query, of_key, of_value = (torch.empty_like(states) for states in (query, key, value))
    for own, seen, scores, (q, k, v) in sequences(query, key, value, *sizes[:2], is_causal, scale, **more):
        slope, result = (each[own].double().transpose(0, 1) for each in (upstream, output))
        weights = (scores - log_total[:, own, None]).exp()
        of_scores = scale * weights * (slope @ v.mT - (slope * result).sum(-1, keepdim=True))
        of_query[own] = (of_scores @ k).transpose(0, 1)
        for gradient, by_head in ((of_key, of_scores.mT @ q), (of_value, weights.mT @ slope)):
            gradient[seen] = by_head.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)
    return of_query, of_key, of_value


@contextlib.contextmanager
def flash_on_cpu():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield
