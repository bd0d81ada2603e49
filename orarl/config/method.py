"""Settings of the OraRL method and of its oracles."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from orarl.config.checks import PREFIX, check_choice, check_count, check_number, check_switch, is_finite_number
from orarl.errors import OraRLError

EPS = 1e-6
ANSWER_SLOT = "{answer}"
DEFAULT_ORACLE_KEY = "extra_info.oracle"
ADVANTAGES = ("orarl", "grpo", "sft")


@dataclass(frozen=True)
class CorrectionConfig:
    """Settings of the post-selection correction on its own."""

    rms_match: bool = True
    rms_min_scale: float = 0.25
    sigma_policy_floor: float = 1e-3
    eps: float = EPS

    def __post_init__(self) -> None:
        check_switch("rms_match", self.rms_match)
        check_number("rms_min_scale", self.rms_min_scale, at_most=1)
        check_number("sigma_policy_floor", self.sigma_policy_floor)
        check_number("eps", self.eps, positive=True)


@dataclass(frozen=True)
class OraRLConfig:
    """Settings of the method. The defaults are those of Li et al., arXiv 2608.20492."""

    gain_gamma: float = 0.25
    oracle_scale: float = 2.0
    oracle_gap_beta: float = 2.0
    oracle_cap_ratio: float | None = 1.2
    oracle_cap_min: float = 0.05
    oracle_cap_max: float = 1.0
    keep_positive: int = 1
    keep_negative: int = 2
    rms_match: bool = True
    rms_min_scale: float = 0.25
    sigma_floor: float = 1e-3
    reward_range: tuple[float, float] = (0, 1)
    oracle_boost: float = 0.0
    prune: bool = True
    correct: bool = True
    advantages: str = "orarl"

    def __post_init__(self) -> None:
        for name in ("gain_gamma", "oracle_scale", "oracle_gap_beta", "oracle_boost", "sigma_floor"):
            check_number(name, getattr(self, name))
        for name in ("rms_match", "prune", "correct"):
            check_switch(name, getattr(self, name))
        check_number("rms_min_scale", self.rms_min_scale, at_most=1)

        check_choice("advantages", self.advantages, ADVANTAGES)
        if self.oracle_boost and self.advantages != "orarl":
            raise OraRLError(f"oracle_boost has no meaning with advantages={self.advantages}. Set it to 0.")

        if self.oracle_cap_ratio is not None:
            check_number("oracle_cap_ratio", self.oracle_cap_ratio)
        check_number("oracle_cap_min", self.oracle_cap_min)
        check_number("oracle_cap_max", self.oracle_cap_max)
        if self.oracle_cap_min > self.oracle_cap_max:
            raise OraRLError(f"oracle_cap_min ({self.oracle_cap_min}) exceeds oracle_cap_max ({self.oracle_cap_max}).")

        check_count("keep_positive", self.keep_positive)
        check_count("keep_negative", self.keep_negative)
        if self.keep_positive + self.keep_negative == 0:
            raise OraRLError("keep_positive and keep_negative are both 0: keep at least one sampled row.")

        bounds = self.reward_range
        is_pair = isinstance(bounds, Sequence) and len(bounds) == 2 and all(map(is_finite_number, bounds))
        if not is_pair or bounds[0] >= bounds[1]:
            raise OraRLError(f"reward_range must be [lowest, highest], two finite numbers, not {bounds!r}.")
        object.__setattr__(self, "reward_range", tuple(bounds))


def trains_rollouts(config: OraRLConfig) -> bool:
    return config.advantages != "sft"


def min_policy_rows(config: OraRLConfig) -> int:
    """How many sampled rows a group needs."""
    return config.keep_positive + config.keep_negative if config.prune and trains_rollouts(config) else 1


def find_too_few_rollouts(config: OraRLConfig, rollouts: int, key: str) -> Iterator[str]:
    """A sentence, if the host's setting `key` is too low."""
    if rollouts < (needed := min_policy_rows(config)):
        yield (
            f"{key}={rollouts} is too few to keep keep_positive + keep_negative = {needed} rows. Raise it to at least "
            f"{needed} (the paper uses 8), lower those two, or keep all rows with ++{PREFIX}.prune=false."
        )


def kept_per_group(config: OraRLConfig, policy_rows: int) -> int:
    """How many rows a group of `policy_rows` sampled rows and an oracle keeps."""
    if not trains_rollouts(config):
        return 1
    return 1 + (min_policy_rows(config) if config.prune else policy_rows)


@dataclass(frozen=True)
class OracleSettings:
    """Where the oracle's text comes from."""

    key: str | None = None
    template: str | None = None

    def __post_init__(self) -> None:
        if self.key is not None and not (isinstance(self.key, str) and self.key):
            raise OraRLError(f"oracle.key must name a column, such as extra_info.solution, not {self.key!r}.")
        if self.template is not None and not (isinstance(self.template, str) and ANSWER_SLOT in self.template):
            raise OraRLError(
                f"oracle.template must be text that contains {ANSWER_SLOT}, not {self.template!r}. "
                f"On a command line, quote it twice: '++{PREFIX}.oracle.template=\"#### {ANSWER_SLOT}\"'."
            )
