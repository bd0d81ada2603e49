"""Settings of the teacher, of the objective's optional terms, and of its guards."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from orarl.config.checks import PREFIX, check_choice, check_count, check_number, check_path, check_switch
from orarl.errors import OraRLError

PROMPT_SLOT, ANNOTATION_SLOT = "{prompt}", "{annotation}"


@dataclass(frozen=True)
class TeacherSettings:
    path: str | None = None
    temperature: float | None = None  # the student's
    offload: bool = False
    template: str | None = None

    def __post_init__(self) -> None:
        check_path("teacher.path", self.path)
        if self.temperature is not None:
            check_number("teacher.temperature", self.temperature, positive=True)
        check_switch("teacher.offload", self.offload)
        has_slots = isinstance(self.template, str) and PROMPT_SLOT in self.template and ANNOTATION_SLOT in self.template
        if self.template is not None and not has_slots:
            raise OraRLError(
                f"teacher.template must be text that contains {PROMPT_SLOT} and {ANNOTATION_SLOT}, "
                f"not {self.template!r}. On a command line, quote it twice: "
                f"'++{PREFIX}.teacher.template=\"{PROMPT_SLOT} A solution: {ANNOTATION_SLOT}\"'."
            )


@dataclass(frozen=True)
class OpdSettings:
    weight: float = 0.0
    task_weight: float = 1.0
    advantage_clip: float = 10.0

    def __post_init__(self) -> None:
        check_number("opd.weight", self.weight)
        check_number("opd.task_weight", self.task_weight)
        check_number("opd.advantage_clip", self.advantage_clip, positive=True)


@dataclass(frozen=True)
class AnchorSettings:
    weight: float = 0.0
    reverse: bool = False

    def __post_init__(self) -> None:
        check_number("anchor.weight", self.weight)
        check_switch("anchor.reverse", self.reverse)


@dataclass(frozen=True)
class OfflineSettings:
    path: str | None = None
    weight: float = 0.0
    origin_weights: Mapping[str, float] = field(default_factory=dict)
    preferred_weight: float = 0.0
    batch_size: int | None = None  # the step's prompts
    warmup_steps: int = 0

    def __post_init__(self) -> None:
        check_path("offline.path", self.path)
        check_number("offline.weight", self.weight)
        check_number("offline.preferred_weight", self.preferred_weight)
        check_count("offline.warmup_steps", self.warmup_steps)
        if self.batch_size is not None:
            check_count("offline.batch_size", self.batch_size, at_least=1)
        if not isinstance(self.origin_weights, Mapping):
            raise OraRLError(
                f"offline.origin_weights must map origins to weights, as in {{web:0}}, not {self.origin_weights!r}."
            )
        object.__setattr__(self, "origin_weights", {str(name): value for name, value in self.origin_weights.items()})
        for name, value in self.origin_weights.items():
            check_number(f"offline.origin_weights.{name}", value)

        users = {"weight": self.weight, "preferred_weight": self.preferred_weight, "warmup_steps": self.warmup_steps}
        users |= {f"origin_weights.{name}": value for name, value in self.origin_weights.items()}
        for key, value in users.items():
            if value and self.path is None:
                raise OraRLError(
                    f"offline.{key}={value} needs demonstrations. Set it to 0, or {PREFIX}.offline.path to their "
                    "file, which `orarl teacher generate` can write."
                )


@dataclass(frozen=True)
class ScalingSettings:
    per_task: bool = False
    floor: float = 0.05

    def __post_init__(self) -> None:
        check_switch("scaling.per_task", self.per_task)
        check_number("scaling.floor", self.floor, positive=True)


@dataclass(frozen=True)
class GuardSettings:
    on_nonfinite: str = "stop"
    max_skips: int = 3
    kl_every: int = 0
    kl_rows: int = 8
    kl_limit: float | None = None

    def __post_init__(self) -> None:
        check_choice("guards.on_nonfinite", self.on_nonfinite, ("stop", "skip"))
        check_count("guards.max_skips", self.max_skips)
        check_count("guards.kl_every", self.kl_every)
        check_count("guards.kl_rows", self.kl_rows, at_least=1)
        if self.kl_limit is not None:
            check_number("guards.kl_limit", self.kl_limit, positive=True)
            if not self.kl_every:
                raise OraRLError(f"guards.kl_limit needs a measurement to compare with. Set {PREFIX}.guards.kl_every.")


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
                raise OraRLError(f"{key}={weight} needs a teacher. Set {PREFIX}.teacher.path to a Hugging Face model.")

    @property
    def teacher_weights(self) -> dict[str, float]:
        """The terms that are on and need the teacher. Without any it is not loaded."""
        weights = {"opd.weight": self.opd.weight, "anchor.weight": self.anchor.weight}
        weights["offline.preferred_weight"] = self.offline.preferred_weight
        return {key: weight for key, weight in weights.items() if weight}


SECTIONS = {
    "teacher": TeacherSettings,
    "opd": OpdSettings,
    "anchor": AnchorSettings,
    "offline": OfflineSettings,
    "scaling": ScalingSettings,
    "guards": GuardSettings,
}
