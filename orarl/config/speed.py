"""The switches of the fast paths. Each takes effect only where it leaves the gradient as it is."""

from dataclasses import dataclass, replace

from orarl.config.field_types import Switch
from orarl.config.validation import Validated

FAST_PATHS = ("skip_old_pass", "response_logits", "shared_prompt")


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
