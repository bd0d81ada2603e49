"""Settings of the teacher, of the objective's optional terms, and of its guards."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from orarl.config.field_types import Count, NonNegative, OnePath, Positive, PositiveCount, Switch, Text
from orarl.config.validation import PREFIX, Validated, must, suggest_among
from orarl.errors import OraRLError

PROMPT_SLOT = "{prompt}"
ANNOTATION_SLOT = "{annotation}"

_BOTH_SLOTS = re.compile(f"(?s)^(?=.*{re.escape(PROMPT_SLOT)})(?=.*{re.escape(ANNOTATION_SLOT)})")
_QUOTING = (
    f"On a command line, quote it twice: '++{PREFIX}.teacher.template=\"{{prompt}} A solution: {{annotation}}\"'."
)
_Template = Annotated[
    Text, Field(pattern=_BOTH_SLOTS), must(f"be text that contains {PROMPT_SLOT} and {ANNOTATION_SLOT}", _QUOTING)
]
_Reaction = Literal["stop", "skip"]
_Origin = Annotated[str, BeforeValidator(str)]  # YAML reads a name such as 2024 as a number.
_Weights = Annotated[Mapping[_Origin, NonNegative], must("map origins to weights of at least 0, as in {web:0}")]


@dataclass(frozen=True)
class TeacherSettings(Validated):
    path: OnePath | None = None
    temperature: Positive | None = None  # None means the student's temperature.
    offload: Switch = False
    template: _Template | None = None


@dataclass(frozen=True)
class OpdSettings(Validated):
    weight: NonNegative = 0.0
    task_weight: NonNegative = 1.0
    advantage_clip: Positive = 10.0


@dataclass(frozen=True)
class AnchorSettings(Validated):
    weight: NonNegative = 0.0
    reverse: Switch = False


@dataclass(frozen=True)
class OfflineSettings(Validated):
    path: OnePath | None = None
    weight: NonNegative = 0.0
    origin_weights: _Weights = field(default_factory=dict)
    preferred_weight: NonNegative = 0.0
    batch_size: PositiveCount | None = None  # None means as many as a step has prompts.
    warmup_steps: Count = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        values = {"weight": self.weight, "preferred_weight": self.preferred_weight, "warmup_steps": self.warmup_steps}
        values |= {f"origin_weights.{origin}": weight for origin, weight in self.origin_weights.items()}
        for key, value in values.items():
            if value and self.path is None:
                raise OraRLError(
                    f"{key}={value} needs demonstrations. Set it to 0, or {PREFIX}.offline.path to their file, "
                    "which `orarl teacher generate` can write."
                )


@dataclass(frozen=True)
class ScalingSettings(Validated):
    per_task: Switch = False
    floor: Positive = 0.05


@dataclass(frozen=True)
class GuardSettings(Validated):
    on_nonfinite: Annotated[_Reaction, suggest_among(_Reaction)] = "stop"
    max_skips: Count = 3
    kl_every: Count = 0
    kl_rows: PositiveCount = 8
    kl_limit: Positive | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kl_limit is not None and not self.kl_every:
            raise OraRLError(f"kl_limit needs a measurement to compare with. Set {PREFIX}.guards.kl_every.")


@dataclass(frozen=True)
class Objective:
    teacher: TeacherSettings = field(default_factory=TeacherSettings)
    opd: OpdSettings = field(default_factory=OpdSettings)
    anchor: AnchorSettings = field(default_factory=AnchorSettings)
    offline: OfflineSettings = field(default_factory=OfflineSettings)
    scaling: ScalingSettings = field(default_factory=ScalingSettings)
    guards: GuardSettings = field(default_factory=GuardSettings)

    def __post_init__(self) -> None:
        for key, weight in self.teacher_weights.items():
            if self.teacher.path is None:
                raise OraRLError(
                    f"{PREFIX}.{key}={weight} needs a teacher. Set {PREFIX}.teacher.path to a Hugging Face model."
                )

    @property
    def needs_whole_logits(self) -> bool:
        """Return whether a term or a guard reads the logits of the whole vocabulary at every token of a row."""
        return bool(self.anchor.weight or self.offline.preferred_weight or self.guards.kl_every)

    @property
    def teacher_weights(self) -> dict[str, float]:
        """Return the weights of the terms that are on and need the teacher, which is loaded only if there is one."""
        weights = {"opd.weight": self.opd.weight, "anchor.weight": self.anchor.weight}
        weights["offline.preferred_weight"] = self.offline.preferred_weight
        return {key: weight for key, weight in weights.items() if weight}


SECTIONS = {section.name: section.type for section in fields(Objective)}
