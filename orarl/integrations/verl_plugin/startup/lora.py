"""Reads what is known of a run's LoRA adapter before any model loads."""

import json
import re
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

_HEAD = "lm_head"


def uses_lora(model: DictConfig) -> bool:
    return bool(model.lora_rank > 0 or model.lora.rank > 0 or model.lora_adapter_path)


def describe_adapter(model: DictConfig) -> dict[str, Any] | None:
    """Return the arguments of peft's `LoraConfig` with which verl builds the adapter, where they are known."""
    if model.lora_adapter_path:
        return _read_saved_config(model)
    values: Any = OmegaConf.to_container(model, resolve=True)
    names = "lora_alpha", "target_modules", "target_parameters", "exclude_modules"
    return {"r": model.lora_rank, **{name: values.get(name) for name in names}} if model.lora_rank else None


def why_adapter_is_random(model: DictConfig) -> str | None:
    """Return why the adapter may use dropout, or None. verl's own adapters have none, but a saved one may."""
    if not model.get("lora_adapter_path"):
        return None
    saved = _read_saved_config(model)
    if saved is None:
        return "the adapter may train with dropout, and its config is not on this node"
    return f"the adapter trains with lora_dropout={saved['lora_dropout']}" if saved.get("lora_dropout") else None


def adapts_last_layer(model: DictConfig) -> bool:
    """Return whether the adapter covers the head. peft reads a list as names of layers, and a string as a pattern."""
    if not model.lora_rank:
        return False
    saved = _read_saved_config(model) if model.get("lora_adapter_path") else None
    targets = (saved or model).get("target_modules") or ()
    return bool(re.fullmatch(targets, _HEAD)) if isinstance(targets, str) else _HEAD in targets


def _read_saved_config(model: DictConfig) -> dict[str, Any] | None:
    try:
        return dict(json.loads(Path(model.lora_adapter_path, "adapter_config.json").read_bytes()))
    except (OSError, ValueError):
        return None
