"""Stand-ins on the CPU for a GPU's kernels: those of flash-attn, and matrix products of 16-bit numbers.

The two functions of flash-attn that transformers and verl call are in plain PyTorch, under their own arguments. With
them, the code that packs rows, finds their borders and exchanges them between ranks is the code of a GPU run.
"""

import functools
import warnings

import torch
from torch import Tensor
from torch.nn.functional import dropout, scaled_dot_product_attention

_NO_WINDOW = (-1, -1)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = _NO_WINDOW,
    softcap: float = 0.0,
    s_aux: Tensor | None = None,
) -> Tensor:
    """Attend over (rows, tokens, heads, size) in float32, like the kernel. `s_aux` is each head's attention sink."""
    query, key, value = (states.transpose(1, 2).float() for states in (q, k, v))
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    with torch.autocast("cpu", enabled=False):
        if window_size == _NO_WINDOW and not softcap and s_aux is None and q.shape[1] == k.shape[1]:
            output = scaled_dot_product_attention(
                query, key, value, dropout_p=dropout_p, is_causal=causal, scale=scale, enable_gqa=True
            )
        else:
            key, value = (states.repeat_interleave(q.shape[2] // k.shape[2], 1) for states in (key, value))
            scores = scale * query @ key.mT
            scores = softcap * (scores / softcap).tanh() if softcap else scores
            scores = scores.masked_fill(~_visible(q.shape[1], k.shape[1], causal, window_size), -torch.inf)
            if s_aux is not None:
                scores = torch.cat([scores, s_aux.float()[:, None, None].expand(*scores.shape[:-1], 1)], -1)
            output = dropout(scores.softmax(-1)[..., : k.shape[1]], dropout_p) @ value
    return output.transpose(1, 2).to(v.dtype).contiguous()


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = _NO_WINDOW,
    softcap: float = 0.0,
    s_aux: Tensor | None = None,
) -> Tensor:
    """Attend within each sequence of (tokens, heads, size), which holds the sequences end to end."""
    queries, keys = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
    sequences = zip(q[None].split(queries, 1), k[None].split(keys, 1), v[None].split(keys, 1), strict=True)
    options = dropout_p, softmax_scale, causal, window_size, softcap, s_aux
    return torch.cat([flash_attn_func(query, key, value, *options)[0] for query, key, value in sequences])


def _visible(queries: int, keys: int, causal: bool, window: tuple[int, int]) -> Tensor:
    """Return which keys each query sees. The last query stands at the last key, and a side of -1 has no limit."""
    before, after = (window[0], 0) if causal else window
    ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
    return ((ahead >= -before) | (before < 0)) & ((ahead <= after) | (after < 0))


@functools.cache  # the kernels last as long as the library object
def sum_in_float32() -> torch.library.Library:
    """For the rest of this process, make products of 16-bit numbers as a GPU does: summed in float32, rounded once.

    On a CPU without instructions for them, torch's own take 10 to 70 times as long as those in float32. Ours call the
    `out=` forms, which stay torch's own.
    """
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in ("mm", "addmm", "bmm"):
            library.impl(name, functools.partial(_multiply, name), "CPU")
    return library


def _multiply(name: str, *factors: Tensor, **options: float) -> Tensor:
    dtype = factors[-1].dtype
    if dtype in (torch.bfloat16, torch.float16) and all(factor.dtype == dtype for factor in factors):
        factors = tuple(factor.float() for factor in factors)
    return getattr(torch, name)(*factors, **options, out=factors[-1].new_empty(0)).to(dtype)
