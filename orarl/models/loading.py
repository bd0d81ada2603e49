"""Loads a model's weights. transformers fills any that a folder lacks with random numbers, and only logs that."""

from collections.abc import Collection
from typing import Any

from orarl.errors import OraRLError


def load_whole(loader: Any, path: str | None, /, *, name: object = None, **options: Any) -> Any:
    """Return `loader.from_pretrained(path, **options)`, or raise if a weight is missing. `name` is for that error."""
    model, report = loader.from_pretrained(path, output_loading_info=True, **options)
    refuse_missing(name or path, report["missing_keys"], report["unexpected_keys"])
    return model


def refuse_missing(name: object, missing: Collection[str], unexpected: Collection[str]) -> None:
    if not missing:
        return
    message = f"{name} lacks {len(missing)} of the model's weights, such as {min(missing)}, which would be random."
    if unexpected:
        message += f" It has {len(unexpected)} that the model does not know, such as {min(unexpected)}."
    if any("lora_" in key for key in unexpected):
        message += " It comes from a run with LoRA, so give that run's checkpoint to `orarl export`."
    raise OraRLError(message)


def choose_loader(config: Any) -> Any:
    """Return the class of transformers that loads a model with this config for generating text."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
