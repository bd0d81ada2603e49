"""The switches of the fast paths. Each takes effect only where it leaves the gradient as it is."""

from dataclasses import dataclass, replace

from orarl.config.checks import check_switch

FAST_PATHS = ("skip_old_pass", "response_logits", "shared_prompt")


@dataclass(frozen=True)
class SpeedSettings:
    skip_old_pass: bool = True
    response_logits: bool = True
    shared_prompt: bool = True
    self_check: bool = True  # before the first update, compare them with the plain path on the run's own model

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_switch(f"speed.{name}", value)

    @property
    def paths(self) -> list[str]:
        """Those that are on."""
        return [name for name in FAST_PATHS if getattr(self, name)]

    def only(self, *paths: str) -> "SpeedSettings":
        return replace(self, **{name: name in paths for name in FAST_PATHS})
