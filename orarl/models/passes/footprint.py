"""An estimate of a micro-batch's memory on the fast paths, in the tokens that take as much on the plain one.

A pass has two peaks: inside a layer, and at the logits. On the plain path each token takes part in both, so its user's
limit on tokens covers the higher. Our passes have fewer logits, which may leave room for more tokens in the layers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from orarl.models.passes.architectures import HYBRID_TYPES, find_window
from orarl.models.passes.recurrence import CHUNK


class Footprint(NamedTuple):
    """Memory, each field as a share of what a token takes at the plain path's higher peak."""

    in_layer: float = 1  # what a computed token takes inside a layer
    at_logits: float = 0  # what it still takes when the logits are made
    logits: float = 1  # what the logits of one response token take
    state: float = 0  # what a further response takes for its copy of the prompt's recurrent state
    borrowed_key: float = 0  # what it takes for each token of the prompt that its sliding window covers
    window: int = 0
    peak: float = 1  # The unit of the shares above, in numbers of the model's precision.

    def tokens(self, computed: int, scored: int, borrowed: Sequence[int] = ()) -> float:
        """Return the memory in plain tokens. `scored` includes the tokens of repeated rows, which are not computed.

        `borrowed` has the length of the prompt for each response but the first of its group.
        """
        copies = sum(self.state + self.borrowed_key * min(length, self.window) for length in borrowed)
        return max(computed * self.in_layer, computed * self.at_logits + scored * self.logits) + copies


def estimate_footprint(config: Any, *, trains: bool, is_checkpointed: bool, has_logits: bool = True) -> Footprint:
    """Estimate a model's footprint, erring towards less room.

    Activations are counted high, and logits only once, as if their gradient overwrote them. Fused kernels have no
    logits, only a copy of the hidden states.
    """
    text = config.get_text_config()
    width = text.hidden_size
    size = getattr(text, "head_dim", None) or width // text.num_attention_heads
    attention = (text.num_attention_heads + text.num_key_value_heads) * size
    dense = getattr(text, "intermediate_size", 0)
    experts = getattr(text, "num_experts_per_tok", 0)
    inner = max(dense, experts * (getattr(text, "moe_intermediate_size", dense) + width))
    inner += getattr(text, "shared_expert_intermediate_size", 0)
    recurrence, state = _estimate_recurrence(text) if config.model_type in HYBRID_TYPES else (0, 0)

    saved = 8 * width + max(5 * attention, recurrence) + 4 * inner  # A layer saves this, with float32 copies.
    passing = 2 * width + attention + 2 * inner  # A layer's gradients take this.
    kept = 4 * width  # the embeddings and the last norm
    if trains and not is_checkpointed:
        kept += text.num_hidden_layers * saved
        state *= text.num_hidden_layers
        layer = passing
    else:
        kept += text.num_hidden_layers * width if trains else 0
        layer = saved + passing
    logits = text.vocab_size if has_logits else 2 * width
    # A key, a value and their gradients, which FlashAttention first makes for each head of the queries.
    borrowed_key = (4 * text.num_key_value_heads + 2 * text.num_attention_heads) * size
    peak = kept + max(layer, logits)
    window = find_window(config) or 0
    shares = (size / peak for size in (kept + layer, kept, logits, state, borrowed_key))
    return Footprint._make((*shares, window, peak))


def _estimate_recurrence(text: Any) -> tuple[float, float]:
    """Return what a gated delta layer saves for a token and for a response. A number in float32 counts twice."""
    from transformers.utils.import_utils import is_flash_linear_attention_available

    heads, keys, values = text.linear_num_value_heads, text.linear_key_head_dim, text.linear_value_head_dim
    state = 2 * heads * keys * values
    saved = 4 * (2 * text.linear_num_key_heads * keys + heads * values) + heads * (4 * keys + 8 * values)
    saved += 2 * state / CHUNK
    if not is_flash_linear_attention_available():  # transformers' loop saves a square for each token of a chunk.
        saved += 2 * heads * (CHUNK**2 / 3 + 6 * CHUNK + 8 * keys + 4 * values)
    return saved, 4 * state
