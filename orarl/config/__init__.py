"""Typed settings. Each class validates itself; docs/settings.md describes the keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from orarl.config.checks import PREFIX as PREFIX
from orarl.config.checks import check_count as check_count
from orarl.config.checks import check_number as check_number
from orarl.config.method import ANSWER_SLOT as ANSWER_SLOT
from orarl.config.method import DEFAULT_ORACLE_KEY as DEFAULT_ORACLE_KEY
from orarl.config.method import EPS as EPS
from orarl.config.method import CorrectionConfig as CorrectionConfig
from orarl.config.method import OracleSettings as OracleSettings
from orarl.config.method import OraRLConfig as OraRLConfig
from orarl.config.method import find_too_few_rollouts as find_too_few_rollouts
from orarl.config.method import kept_per_group as kept_per_group
from orarl.config.method import min_policy_rows as min_policy_rows
from orarl.config.method import trains_rollouts as trains_rollouts
from orarl.config.objective import SECTIONS
from orarl.config.objective import Objective as Objective
from orarl.config.speed import SpeedSettings as SpeedSettings
from orarl.errors import OraRLError, suggest

TRAINER_SECTIONS: dict[str, Any] = {**SECTIONS, "speed": SpeedSettings}  # each brings our trainer, under GRPO too
_SECTIONS: dict[str, Any] = {"oracle": OracleSettings, **TRAINER_SECTIONS}
KEYS = (
    *(key.name for key in fields(OraRLConfig)),
    *(f"{name}.{key.name}" for name, section in _SECTIONS.items() for key in fields(section)),
)


@dataclass(frozen=True)
class Settings:
    """Everything under `algorithm.orarl`."""

    method: OraRLConfig = field(default_factory=OraRLConfig)
    oracle: OracleSettings = field(default_factory=OracleSettings)
    has_reward_range: bool = False  # a range that the user set overrides the known ranges of the host's scorers
    objective: Objective = field(default_factory=Objective)
    speed: SpeedSettings = field(default_factory=SpeedSettings)


def read_settings(section: Any, opd_defaults: Mapping[str, float] | None = None) -> Settings:
    """Parse the `algorithm.orarl` section of a host's config; None gives the defaults."""
    method = _as_dict(section, PREFIX)
    sections = {name: _as_dict(method.pop(name, None), f"{PREFIX}.{name}") for name in _SECTIONS}
    for key in [*method, *(f"{name}.{key}" for name, values in sections.items() for key in values)]:
        if key not in KEYS:
            raise OraRLError(f"{PREFIX}.{key} is not a setting. {suggest(_nearest_form(str(key), method), KEYS)}")
    sections["opd"] = {**(opd_defaults or {}), **{key: v for key, v in sections["opd"].items() if v is not None}}
    try:
        parsed = {name: _SECTIONS[name](**values) for name, values in sections.items()}
        oracle, speed = parsed.pop("oracle"), parsed.pop("speed")
        return Settings(OraRLConfig(**method), oracle, "reward_range" in method, Objective(**parsed), speed)
    except OraRLError as error:
        raise OraRLError(f"{PREFIX}.{error}") from None  # each message starts with its key


def _nearest_form(key: str, method: Mapping[str, Any]) -> str:
    """A misspelt section is nearer to a known key with its first own key attached."""
    value = method.get(key)
    return f"{key}.{next(iter(value))}" if isinstance(value, Mapping) and value else key


def _as_dict(section: Any, name: str) -> dict[str, Any]:
    if section is not None and not isinstance(section, Mapping):
        raise OraRLError(f"{name} is a section, so it cannot be {section!r}. Set its keys: ++{name}.KEY=VALUE.")
    return dict(section or {})
