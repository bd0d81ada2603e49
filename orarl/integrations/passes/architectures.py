"""What is known of a model from its config. A test holds each type that is listed here to the plain path."""

import re
from typing import Any

# Their only mixing of tokens is causal attention, which finds a token's place by its position id alone.
SHARING_TYPES = (
    *("llama", "mistral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"),
)
# Their logits are their last layer's output as it is, where others scale or cap it.
PLAIN_HEAD_TYPES = (*SHARING_TYPES, "qwen3_next", "qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text")

_NOISE = re.compile(r".*(dropout|pdrop|drop_path|jitter_noise|layerdrop).*")
_OF_OTHER_HEADS = ("classifier", "summary")


def has_plain_head(config: Any) -> bool:
    return config.model_type in PLAIN_HEAD_TYPES and _is_transformers_own(config)


def why_not_shared(config: Any) -> str | None:
    text = config.get_text_config()
    if config.model_type not in SHARING_TYPES or not _is_transformers_own(config):
        return f"it is not proven exact for {config.model_type} models"
    kinds = getattr(text, "layer_types", None)
    if set(kinds) != {"full_attention"} if kinds else getattr(text, "sliding_window", None):
        return "the model has sliding windows"
    rope = getattr(text, "rope_parameters", None) or getattr(text, "rope_scaling", None) or {}
    if rope.get("rope_type") in ("dynamic", "longrope"):
        return "the model's rotary frequencies depend on a micro-batch's length"
    return why_random(config)


def why_random(config: Any) -> str | None:
    """Whether a training pass differs from any other."""
    for part in filter(None, (config, *(getattr(config, name, None) for name in config.sub_configs))):
        for name, value in vars(part).items():
            if _NOISE.fullmatch(name) and not name.startswith(_OF_OTHER_HEADS) and isinstance(value, float) and value:
                return f"the model trains with {name}={value:g}"
    return None


def logits_per_activation(config: Any, is_checkpointed: bool) -> float:
    """For one token, a low estimate of the memory of its logits and their gradient over that of its activations."""
    text = config.get_text_config()
    layer = 12 * text.hidden_size + 4 * text.intermediate_size
    kept = text.num_hidden_layers * (text.hidden_size if is_checkpointed else layer) + layer * is_checkpointed
    return float(min(2 * text.vocab_size / kept, 1))


def _is_transformers_own(config: Any) -> bool:
    return type(config).__module__.startswith("transformers.") and not getattr(config, "auto_map", None)
