"""Settings of the OraRL method, of its oracles, and of its fast paths."""

import re
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from orarl.config.validation import (
    PREFIX,
    Count,
    Finite,
    NonNegative,
    Positive,
    PositiveCount,
    Share,
    Switch,
    Text,
    Validated,
    must,
    suggest_among,
)
from orarl.errors import OraRLError

EPS = 1e-6
ANSWER_SLOT = "{answer}"
REWARD_TIMEOUT = 120.0  # seconds without a score, after which the reward function has hung
FAST_PATHS = ("skip_old_pass", "response_logits", "shared_prompt")


def _require_ascending(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] >= bounds[1]:
        raise ValueError("The range is empty.")
    return bounds


_Advantages = Literal["orarl", "grpo", "sft"]
_BoostWeight = Literal["gap", "shortfall"]
_Bare = Literal["auto", "always", "never"]
_Range = Annotated[
    tuple[Finite, Finite], AfterValidator(_require_ascending), must("be [lowest, highest], two finite numbers")
]
_QUOTING = f"On a command line, quote it twice: '++{PREFIX}.oracle.template=\"#### {ANSWER_SLOT}\"'."
_Template = Annotated[
    Text, Field(pattern=re.escape(ANSWER_SLOT)), must(f"be text that contains {ANSWER_SLOT}", _QUOTING)
]


@dataclass(frozen=True)
class CorrectionConfig(Validated):
    """Settings of the post-selection correction, for trainers that call it on its own."""

    rms_match: Switch = True
    rms_min_scale: Share = 0.25
    sigma_policy_floor: NonNegative = 1e-3
    eps: Positive = EPS


@dataclass(frozen=True)
class OraRLConfig(Validated):
    """Settings of the method. The defaults are those of Li et al., arXiv 2608.20492."""

    gain_gamma: NonNegative = 0.25
    oracle_scale: NonNegative = 2.0
    oracle_gap_beta: NonNegative = 2.0
    oracle_cap_ratio: NonNegative | None = 1.2
    oracle_cap_min: NonNegative = 0.05
    oracle_cap_max: NonNegative = 1.0
    keep_positive: Count = 1
    keep_negative: Count = 2
    rms_match: Switch = True
    rms_min_scale: Share = 0.25
    sigma_floor: NonNegative = 1e-3
    reward_range: _Range = (0, 1)
    oracle_boost: NonNegative = 0.0
    prune: Switch = True
    correct: Switch = True
    advantages: Annotated[_Advantages, suggest_among(_Advantages)] = "orarl"
    boost_weight: Annotated[_BoostWeight, suggest_among(_BoostWeight)] = "gap"
    drop_weightless: Switch = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.oracle_boost and self.advantages != "orarl":
            raise OraRLError(f"oracle_boost has no meaning with advantages={self.advantages}. Set it to 0.")
        if self.oracle_cap_min > self.oracle_cap_max:
            raise OraRLError(
                f"oracle_cap_min ({self.oracle_cap_min:g}) exceeds oracle_cap_max ({self.oracle_cap_max:g})."
            )
        if self.keep_positive + self.keep_negative == 0:
            raise OraRLError("keep_positive and keep_negative are both 0: keep at least one sampled row.")


def trains_rollouts(config: OraRLConfig) -> bool:
    return config.advantages != "sft"


def kept_per_group(config: OraRLConfig, rollouts: int) -> int:
    """Return how many rows are kept at most of a group that has an oracle and this many rollouts."""
    return 1 + (min(config.keep_positive + config.keep_negative, rollouts) if config.prune else rollouts)


@dataclass(frozen=True)
class OracleSettings(Validated):
    """Settings that say where the oracle's text comes from."""

    key: Annotated[Text, must("name a column, such as extra_info.solution")] | None = None
    template: _Template | None = None
    bare: Annotated[_Bare, suggest_among(_Bare)] = "auto"  # when a bare answer may be an oracle
    own_successes: Switch = False
    own_successes_max_tokens: PositiveCount = 50_000_000


@dataclass(frozen=True)
class SamplingSettings(Validated):
    """Settings that say how many rollouts each prompt gets."""

    adaptive: Switch = False
    round_size: PositiveCount = 2  # the rollouts of a prompt that has an oracle


@dataclass(frozen=True)
class ImitationSettings(Validated):
    """Settings of the first stage, which trains on the oracles alone."""

    enable: Switch = False  # It comes before the first step, and is kept only if it helps.
    share: Share = 0.0  # Instead, it takes this share of the steps, whatever comes of it.
    lr: Positive | None = None
    batch_size: PositiveCount | None = None

    def count_steps(self, total: int) -> int:
        """Return how many of a run's steps are SFT."""
        steps = round(total * self.share)
        if 0 < self.share < 1 and not 0 < steps < total:
            raise OraRLError(f"Each stage needs a step, but a share of {self.share:g} gives SFT {steps} of {total}.")
        return steps


@dataclass(frozen=True)
class ConsoleSettings(Validated):
    brief: Switch = False  # The console gets one line for each step, and every metric goes to the file log.


@dataclass(frozen=True)
class TimeSettings(Validated):
    limit: Positive | None = None  # in seconds of training
    validations: Count = 0  # at even distances within the limit
    reward_timeout: Positive = REWARD_TIMEOUT

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.validations and self.limit is None:
            raise OraRLError(f"validations are spread over the time limit. Set {PREFIX}.time.limit.")


@dataclass(frozen=True)
class SpeedSettings(Validated):
    skip_old_pass: Switch = True
    response_logits: Switch = True
    shared_prompt: Switch = True
    self_check: Switch = True  # It compares the fast paths with the plain path before the first update.

    @property
    def paths(self) -> list[str]:
        """Return the names of the fast paths that are on."""
        return [name for name in FAST_PATHS if getattr(self, name)]

    def only(self, *paths: str) -> "SpeedSettings":
        """Return a copy in which just these fast paths are on."""
        return replace(self, **{name: name in paths for name in FAST_PATHS})
