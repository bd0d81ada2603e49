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

_RECURRENT_LAYERS = ("linear_attention", "conv", "mamba", "hybrid", "recurrent")
_NOISE = re.compile(r".*(dropout|pdrop|drop_path|jitter_noise|layerdrop).*")
_OF_OTHER_HEADS = ("classifier", "summary")


def has_plain_head(config: Any) -> bool:
    return config.model_type in PLAIN_HEAD_TYPES and _is_transformers_own(config)


def find_logit_changes(config: Any) -> tuple[float, float | None]:
    """The factor by which a model multiplies its last layer's output, and then the soft cap on that."""
    text = config.get_text_config()

    def setting(*names: str) -> Any:
        return next(filter(None, (getattr(text, name, None) for name in names)), None)

    scale = (setting("logit_scale", "lm_head_multiplier") or 1) / (setting("logits_scaling") or 1)
    return scale, setting("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


def is_recurrent(config: Any) -> bool:
    """Whether some layers carry a state along the tokens, and so cannot tell rows apart by their position ids."""
    text = config.get_text_config()
    kinds = getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None) or ()
    return any(kind in _RECURRENT_LAYERS for kind in kinds)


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


def _is_transformers_own(config: Any) -> bool:
    return type(config).__module__.startswith("transformers.") and not getattr(config, "auto_map", None)
