"""Settings of the teacher, of the objective's optional terms, and of its guards."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from orarl.config.validation import (
    PREFIX,
    Count,
    NonNegative,
    OnePath,
    Positive,
    PositiveCount,
    Switch,
    Text,
    Validated,
    must,
    suggest_among,
)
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
_Url = Annotated[Text, Field(pattern="(?i)^https?://"), must("be a URL such as http://localhost:8000/v1")]
_Name = Annotated[Text, must("be a name")]


@dataclass(frozen=True)
class ServerSettings(Validated):
    server: _Url
    model: _Name | None = None  # None means the server's only model.
    tokenizer: _Name | None = None  # It is needed only if the server's own names for the model do not lead to it.


def _as_fields(address: Any) -> Any:
    if isinstance(address, str):
        return {"server": address}
    return dict(address) if isinstance(address, Mapping) else address  # A host's config is no dictionary.


_Address = Annotated[ServerSettings, BeforeValidator(_as_fields)]
_Servers = Annotated[
    Mapping[_Origin, _Address],
    must("map data sources to URLs, as in {math:http://a:8000/v1,code:{server:http://b:8000/v1,model:NAME}}"),
]


@dataclass(frozen=True)
class TeacherSettings(Validated):
    path: OnePath | None = None
    temperature: Positive | None = None  # None means the student's temperature.
    offload: Switch = False
    template: _Template | None = None
    server: _Url | None = None
    model: _Name | None = None
    tokenizer: _Name | None = None
    by_source: _Servers = field(default_factory=dict)
    api_key_env: _Name | None = None
    timeout: Positive = 300.0
    retries: Count = 8  # The waits between them come to about 45 s.
    concurrency: PositiveCount = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_served and self.temperature not in (None, 1):
            raise OraRLError("temperature must be 1 or null with a server, which gives its log-probs at 1.")

    @property
    def is_served(self) -> bool:
        return self.server is not None or bool(self.by_source)


@dataclass(frozen=True)
class OpdSettings(Validated):
    weight: NonNegative = 0.0
    task_weight: NonNegative = 1.0
    advantage_clip: Positive = 10.0
    first: Switch | None = None  # Distil until the student stops gaining, and only then train on rewards.
    lr: Positive | None = None  # the rate of that stage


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
    # In bfloat16, rounding moves SmolLM2-135M's log-probs by 0.04 to 0.08 in the mean.
    sampler_gap_limit: Positive | None = 0.3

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
            if self.teacher.path is None and not (key == "opd.weight" and self.teacher.is_served):
                fix = f"Set {PREFIX}.teacher.path to a Hugging Face model"
                fix += f", or {PREFIX}.teacher.server to its URL" if key == "opd.weight" else ""
                raise OraRLError(f"{PREFIX}.{key}={weight} needs a teacher. {fix}.")

    @property
    def loads_teacher(self) -> bool:
        """Return whether some term needs the teacher at `teacher.path` on the training ranks."""
        is_served = {"opd.weight"} if self.teacher.server is not None else set()
        return self.teacher.path is not None and bool(self.teacher_weights.keys() - is_served)

    @property
    def needs_whole_logits(self) -> bool:
        """Return whether a term or a guard reads the logits of the whole vocabulary at every token of a row."""
        return bool(self.anchor.weight or self.offline.preferred_weight or self.guards.kl_every)

    @property
    def teacher_weights(self) -> dict[str, float]:
        """Return the weights of the terms that are on and need a teacher."""
        weights = {"opd.weight": self.opd.weight, "anchor.weight": self.anchor.weight}
        weights["offline.preferred_weight"] = self.offline.preferred_weight
        return {key: weight for key, weight in weights.items() if weight}


SECTIONS = {section.name: section.type for section in fields(Objective)}
