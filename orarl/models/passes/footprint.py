"""An estimate of a micro-batch's memory on the fast paths, in the tokens that take as much on the plain one.

A pass has two peaks: inside a layer, and at the logits. On the plain path each token takes part in both, so its user's
limit on tokens covers the higher. Our passes have fewer logits, which may leave room for more tokens in the layers.
"""

from typing import Any, NamedTuple


class Footprint(NamedTuple):
    """Memory for one token, each field as a share of what a token takes at the plain path's higher peak."""

    in_layer: float = 1  # what a computed token takes inside a layer
    at_logits: float = 0  # what it still takes when the logits are made
    logits: float = 1  # what the logits of one response token take

    def tokens(self, computed: int, scored: int) -> float:
        """Return the memory in plain tokens. `scored` includes the tokens of repeated rows, which are not computed."""
        return max(computed * self.in_layer, computed * self.at_logits + scored * self.logits)


def estimate_footprint(config: Any, *, trains: bool, is_checkpointed: bool, has_logits: bool = True) -> Footprint:
    """Estimate a model's footprint, erring towards less room.

    Activations are counted high, and logits only once, as if their gradient overwrote them. Fused kernels have no
    logits, only a copy of the hidden states.
    """
    text = config.get_text_config()
    width = text.hidden_size
    size = getattr(text, "head_dim", None) or width // text.num_attention_heads
    attention = (text.num_attention_heads + text.num_key_value_heads) * size
    experts = getattr(text, "num_experts_per_tok", 0)
    inner = max(text.intermediate_size, experts * (getattr(text, "moe_intermediate_size", 0) + width))
    inner += getattr(text, "shared_expert_intermediate_size", 0)

    saved = 8 * width + 5 * attention + 4 * inner  # A layer saves this, with its norms' float32 copies.
    passing = 2 * width + attention + 2 * inner  # A layer's gradients take this.
    kept = 4 * width  # the embeddings and the last norm
    if trains and not is_checkpointed:
        kept += text.num_hidden_layers * saved
        layer = passing
    else:
        kept += text.num_hidden_layers * width if trains else 0
        layer = saved + passing
    logits = text.vocab_size if has_logits else 2 * width
    peak = kept + max(layer, logits)
    return Footprint((kept + layer) / peak, kept / peak, logits / peak)
