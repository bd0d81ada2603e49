"""The switches of the fast paths. Each takes effect only where it leaves the gradient as it is."""

from dataclasses import dataclass

from orarl.config.checks import check_switch


@dataclass(frozen=True)
class SpeedSettings:
    skip_old_pass: bool = True
    response_logits: bool = True
    shared_prompt: bool = True

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_switch(f"speed.{name}", value)
