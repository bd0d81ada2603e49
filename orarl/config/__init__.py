"""The settings under `algorithm.orarl`, as frozen dataclasses that pydantic validates."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any

from pydantic import ValidationError

from orarl.config.method import ANSWER_SLOT as ANSWER_SLOT
from orarl.config.method import EPS as EPS
from orarl.config.method import REWARD_TIMEOUT as REWARD_TIMEOUT
from orarl.config.method import ConsoleSettings as ConsoleSettings
from orarl.config.method import CorrectionConfig as CorrectionConfig
from orarl.config.method import ImitationSettings as ImitationSettings
from orarl.config.method import OracleSettings as OracleSettings
from orarl.config.method import OraRLConfig as OraRLConfig
from orarl.config.method import SamplingSettings as SamplingSettings
from orarl.config.method import SpeedSettings as SpeedSettings
from orarl.config.method import TimeSettings as TimeSettings
from orarl.config.method import kept_per_group as kept_per_group
from orarl.config.method import trains_rollouts as trains_rollouts
from orarl.config.objective import SECTIONS
from orarl.config.objective import Objective as Objective
from orarl.config.validation import PREFIX as PREFIX
from orarl.config.validation import adapter_for, describe_problem, must, validate
from orarl.errors import OraRLError, suggest

# A run that sets any of these sections gets our trainer, even under GRPO.
TRAINER_SECTIONS: dict[str, Any] = {
    **SECTIONS,
    "speed": SpeedSettings,
    "imitation": ImitationSettings,
    "time": TimeSettings,
}
_SECTIONS: dict[str, Any] = {
    "oracle": OracleSettings,
    "sampling": SamplingSettings,
    "console": ConsoleSettings,
    **TRAINER_SECTIONS,
}
KEYS = (
    *(key.name for key in fields(OraRLConfig)),
    *(f"{name}.{key.name}" for name, section in _SECTIONS.items() for key in fields(section)),
)
_Section = Annotated[dict[Any, Any] | None, must("be a section", "Set its keys one by one, as in ++SECTION.KEY=VALUE.")]


@dataclass(frozen=True)
class Settings:
    """All the settings of a run."""

    method: OraRLConfig = field(default_factory=OraRLConfig)
    oracle: OracleSettings = field(default_factory=OracleSettings)
    has_reward_range: bool = False  # A range that the user set overrides those of the host's reward functions.
    objective: Objective = field(default_factory=Objective)
    speed: SpeedSettings = field(default_factory=SpeedSettings)
    sampling: SamplingSettings = field(default_factory=SamplingSettings)
    imitation: ImitationSettings = field(default_factory=ImitationSettings)
    time: TimeSettings = field(default_factory=TimeSettings)
    console: ConsoleSettings = field(default_factory=ConsoleSettings)

    @property
    def replaces_reference(self) -> bool:
        """Whether a stage comes before RL, whose model then becomes the KL reference."""
        return bool(self.imitation.enable or self.imitation.share or self.objective.opd.first)


def read_settings(section: Any, opd_defaults: Mapping[str, float] | None = None) -> Settings:
    """Parse the `algorithm.orarl` section of a host's config; None gives the defaults."""
    method = validate(PREFIX, section, _Section) or {}
    sections = {name: validate(f"{PREFIX}.{name}", method.pop(name, None), _Section) or {} for name in _SECTIONS}
    given_opd = {key: value for key, value in sections["opd"].items() if value is not None}
    sections["opd"] = {**(opd_defaults or {}), **given_opd}

    config = _read_record(PREFIX, method, OraRLConfig)
    records = {name: _read_record(f"{PREFIX}.{name}", sections[name], kind) for name, kind in _SECTIONS.items()}
    objective = _choose_distillation(records, has_weight="weight" in sections["opd"])
    oracle, imitation = records["oracle"], records["imitation"]
    if not trains_rollouts(config):
        imitation = replace(imitation, share=1.0)
    if oracle.bare == "auto" and imitation.share:  # SFT has nothing else to train on.
        oracle = replace(oracle, bare="always")
    others = records["speed"], records["sampling"], imitation, records["time"], records["console"]
    return Settings(config, oracle, "reward_range" in method, objective, *others)


def _choose_distillation(records: Mapping[str, Any], has_weight: bool) -> Objective:
    """Return the objective. `auto` distils first from a teacher that the user has given no other job."""
    objective = Objective(**{name: records[name] for name in SECTIONS})
    opd, teacher = objective.opd, objective.teacher
    is_idle = (teacher.path is not None or teacher.is_served) and not (has_weight or objective.teacher_weights)
    if not (opd.first or (opd.first is None and is_idle and records["imitation"].enable)):
        return objective
    return replace(
        objective, opd=replace(opd, first=True, weight=opd.weight or 1.0, task_weight=opd.task_weight or 1.0)
    )


def _read_record(name: str, values: dict[Any, Any], kind: type) -> Any:
    try:
        return adapter_for(kind).validate_python(values)
    except ValidationError as error:
        problem = error.errors()[0]
    if problem["type"] not in ("unexpected_keyword_argument", "invalid_key"):
        raise OraRLError(describe_problem(name, problem))
    key = f"{name}.{problem['loc'][0]}"
    written = key.removeprefix(f"{PREFIX}.")
    if isinstance(problem["input"], Mapping) and problem["input"]:
        written += f".{next(iter(problem['input']))}"  # `techer.offload` is nearer to a known key than `techer` is.
    raise OraRLError(f"{key} is not a setting. {suggest(written, KEYS)}")
