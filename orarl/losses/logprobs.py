"""Log-probabilities of response tokens, from a causal model's logits."""

from numbers import Integral

from torch import Tensor

from orarl.errors import OraRLError
from orarl.losses.softmax import token_log_probs


def response_token_logps(logits: Tensor, response_ids: Tensor, response_start: int) -> Tensor:
    """Give response token j its log-softmax value at position `response_start - 1 + j`, which predicts it.

    Args:
        logits: (..., positions, vocabulary), over prompt and response.
        response_ids: (..., response tokens) integers.
        response_start: the prompt's length, padding included.

    Returns:
        (..., response tokens), computed in float32 (float64 for float64 logits), without a copy of the logits.
    """
    if isinstance(response_start, bool) or not isinstance(response_start, Integral) or response_start < 1:
        raise OraRLError(f"response_start must be a whole number of at least 1, not {response_start!r}.")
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

    rows = logits.shape[:-2].numel()
    tokens = response_ids.long().reshape(rows, length)
    log_probs, _ = token_log_probs(logits.reshape(rows, positions, vocabulary), tokens, first)
    return log_probs.reshape(response_ids.shape)
