"""Log-probabilities of response tokens, from a causal model's logits."""

import torch
from torch import Tensor

from orarl.config import check_count
from orarl.errors import OraRLError


def response_token_logps(logits: Tensor, response_ids: Tensor, response_start: int) -> Tensor:
    """Give response token j its log-softmax value at position `response_start - 1 + j`, which predicts it.

    Args:
        logits: (..., positions, vocabulary), over prompt and response.
        response_ids: (..., response tokens) integers.
        response_start: the prompt's length, padding included.

    Returns:
        (..., response tokens), computed in float32 (float64 for float64 logits).
    """
    check_count("response_start", response_start, at_least=1)
    if logits.ndim < 2 or response_ids.ndim != logits.ndim - 1 or response_ids.shape[:-1] != logits.shape[:-2]:
        raise OraRLError(
            "logits must be (..., positions, vocabulary) and response_ids (..., response tokens), "
            f"but their shapes are {tuple(logits.shape)} and {tuple(response_ids.shape)}."
        )
    positions, vocabulary = logits.shape[-2:]
    first, length = response_start - 1, response_ids.shape[-1]
    if first + length > positions:
        raise OraRLError(
            f"{length} response tokens after a prompt of {response_start} need logits at {first + length} positions, "
            f"but there are {positions}."
        )
    if response_ids.is_floating_point() or ((response_ids < 0) | (response_ids >= vocabulary)).any():
        raise OraRLError(f"response_ids must be integers from 0 to {vocabulary - 1}; pad with a real token id.")

    dtype = torch.promote_types(logits.dtype, torch.float32)
    logps = logits[..., first : first + length, :].log_softmax(-1, dtype=dtype)
    return logps.gather(-1, response_ids.long().unsqueeze(-1)).squeeze(-1)
