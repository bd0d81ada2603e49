"""What a model's config says about its passes. A test compares each type that is listed here with the plain path."""

import copy
import re
from typing import Any

import torch

from orarl.models.passes.attention import BranchingAttention

QWEN2_VL = ("qwen2_vl", "qwen2_5_vl")
QWEN3_VL = ("qwen3_vl", "qwen3_vl_moe")
QWEN3_5 = ("qwen3_5", "qwen3_5_moe")
QWEN_VISION_FAMILIES = (QWEN2_VL, QWEN3_VL, QWEN3_5)

# These types mix tokens only through causal attention, which finds a token's place by its position id alone.
ATTENTION_ONLY_TEXT_TYPES = ("llama", "mistral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
# These also have gated delta layers.
HYBRID_TYPES = (*QWEN3_5, "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
# These tell each call of the attention its sliding window. verl gives Gemma 3 no images, whose tokens would see ahead.
WINDOWED_TYPES = ("mistral", "qwen2", "qwen3", "qwen3_moe", "gemma3", "gemma3_text", "gpt_oss")
SHARING_TYPES = tuple(dict.fromkeys((*ATTENTION_ONLY_TEXT_TYPES, *QWEN2_VL, *QWEN3_VL, *HYBRID_TYPES, *WINDOWED_TYPES)))

_RECURRENT_LAYERS = ("linear_attention", "conv", "mamba", "hybrid", "recurrent")
_NOISE = re.compile(r".*(dropout|pdrop|drop_path|jitter_noise|layerdrop).*")
_OF_OTHER_HEADS = ("classifier", "summary")


def has_plain_head(config: Any) -> bool:
    """Return whether the logits are known to be the output of the last layer. Other models may scale or cap it."""
    is_known = config.model_type in SHARING_TYPES and _is_transformers_own(config)
    return is_known and find_logit_changes(config) == (1, None)


def find_logit_changes(config: Any) -> tuple[float, float | None]:
    """Return the factor by which a model multiplies its last layer's output, and the soft cap that follows."""
    text = config.get_text_config()

    def setting(*names: str) -> Any:
        return next(filter(None, (getattr(text, name, None) for name in names)), None)

    scale = (setting("logit_scale", "lm_head_multiplier") or 1) / (setting("logits_scaling") or 1)
    return scale, setting("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


def is_recurrent(config: Any) -> bool:
    """Return whether some layers carry a state along the tokens, and so ignore the borders of packed rows."""
    text = config.get_text_config()
    kinds = getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None) or ()
    return any(kind in _RECURRENT_LAYERS for kind in kinds)


def find_window(config: Any) -> int | None:
    """Return the sliding window, if any layer has one."""
    text = config.get_text_config()
    kinds = getattr(text, "layer_types", None)
    return getattr(text, "sliding_window", None) if not kinds or "sliding_attention" in kinds else None


def rotary_settings(config: Any) -> dict[str, Any]:
    text = config.get_text_config()
    return getattr(text, "rope_parameters", None) or getattr(text, "rope_scaling", None) or {}


def why_not_shared(config: Any) -> str | None:
    """Return the reason why the rows of a group cannot share their prompt in this model, or None if they can."""
    text = config.get_text_config()
    if config.model_type not in SHARING_TYPES or not _is_transformers_own(config):
        return f"it is not proven exact for {config.model_type} models"
    if find_window(config) and config.model_type not in WINDOWED_TYPES:
        return f"it is not proven exact for the sliding windows of {config.model_type} models"
    if getattr(text, "use_bidirectional_attention", False):
        return "the model's attention looks ahead"
    rotary = rotary_settings(config)
    of_layers = [part for part in (rotary, *rotary.values()) if isinstance(part, dict)]  # Gemma has one for each kind.
    if any(part.get("rope_type") in ("dynamic", "longrope") for part in of_layers):
        return "the model's rotary frequencies depend on a micro-batch's length"
    return why_random(config) or _find_missing_member(config)


def _find_missing_member(config: Any) -> str | None:
    """Fit the shared prompt to a model without weights, because a version of transformers may move what it needs."""
    import transformers

    with torch.device("meta"):
        model = transformers.AutoModel.from_config(copy.deepcopy(config), attn_implementation="eager")
    try:
        BranchingAttention(model)
    except AttributeError as error:
        return f"under transformers {transformers.__version__}, {error}"
    return None


def why_random(config: Any) -> str | None:
    """Return the reason why a training pass is random, such as dropout, or None if it is not."""
    for part in filter(None, (config, *(getattr(config, name, None) for name in config.sub_configs))):
        for name, value in vars(part).items():
            if _NOISE.fullmatch(name) and not name.startswith(_OF_OTHER_HEADS) and isinstance(value, float) and value:
                return f"the model trains with {name}={value:g}"
    return None


def _is_transformers_own(config: Any) -> bool:
    return type(config).__module__.startswith("transformers.") and not getattr(config, "auto_map", None)
