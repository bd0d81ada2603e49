"""An estimate of a micro-batch's memory on the fast paths, in the tokens that take as much on the plain one.

A pass has two peaks: inside a layer, and at the logits. On the plain path each token takes part in both, so its user's
limit on tokens covers the higher. Our passes have fewer logits, which may leave room for more tokens in the layers.
"""

from typing import Any, NamedTuple


class Footprint(NamedTuple):
    """Each is a share of a plain token's higher peak."""

    in_layer: float = 1  # what a computed token takes inside a layer
    at_logits: float = 0  # what it still takes when the logits are made
    logits: float = 1  # what those of one response token take

    def tokens(self, computed: int, scored: int) -> float:
        """`scored` counts the response tokens of all rows, also of those that repeat another and are not computed."""
        return max(computed * self.in_layer, computed * self.at_logits + scored * self.logits)


def estimate_footprint(config: Any, *, trains: bool, is_checkpointed: bool, has_logits: bool = True) -> Footprint:
    """It errs towards less room: activations are counted high, and logits once, as if overwritten by their gradient.

    Fused kernels have no logits, only a copy of the hidden states for them.
    """
    text = config.get_text_config()
    width = text.hidden_size
    size = getattr(text, "head_dim", None) or width // text.num_attention_heads
    attention = (text.num_attention_heads + text.num_key_value_heads) * size
    experts = getattr(text, "num_experts_per_tok", 0)
    inner = max(text.intermediate_size, experts * (getattr(text, "moe_intermediate_size", 0) + width))
    inner += getattr(text, "shared_expert_intermediate_size", 0)

    saved = 8 * width + 5 * attention + 4 * inner  # by a layer for its backward pass, with the norms' float32 copies
    passing = 2 * width + attention + 2 * inner  # its gradients
    if trains and not is_checkpointed:
        kept, layer = text.num_hidden_layers * saved, passing
    else:
        kept, layer = (text.num_hidden_layers * width if trains else 0), saved + passing
    kept += 4 * width  # the embeddings and the last norm
    logits = text.vocab_size if has_logits else 2 * width
    peak = kept + max(layer, logits)
    return Footprint((kept + layer) / peak, kept / peak, logits / peak)
