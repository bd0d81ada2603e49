"""Turns a preset into overrides, which, unlike the preset, take precedence over a command's own settings."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from hydra import compose, initialize
from omegaconf import OmegaConf


def read_preset(name: str) -> list[str]:
    """Return an override for each setting of `+orarl=NAME`. Hydra finds the file as it does for verl."""
    with initialize(config_path=None, version_base=None):
        settings: Any = OmegaConf.to_container(compose(overrides=[f"+orarl={name}"]))
    return list(_as_overrides(settings, ""))


def _as_overrides(settings: Mapping[str, Any], prefix: str) -> Iterator[str]:
    """Turn `{"a": {"b": True}}` into `++a.b=true`."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _as_overrides(value, f"{prefix}{key}.")
        else:
            yield f"++{prefix}{key}={json.dumps(value)}"
