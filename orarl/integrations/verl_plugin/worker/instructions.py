"""What the trainer tells the workers beside a step's rows. It rides along with them, under `ORDER`."""

from dataclasses import dataclass
from typing import Any

from orarl.config import Objective
from orarl.training.demonstration_stream import Example
from orarl.training.step import RowNote

ORDER = "orarl_order"
# verl files every metric of an update under `actor/`. The trainers take these back out.
OWN_METRICS = ("opd/", "anchor/", "offline/", "teacher/", "guards/", "speed/")
WHOLE_NAME = "="  # before one of verl's own names, which is taken out too


@dataclass(frozen=True)
class SkippedPass:
    """There was no old log-prob pass, so the update does what verl would have done with one."""

    rollout_correction: dict[str, Any] | None  # verl's settings

    @property
    def bypasses(self) -> bool:
        return bool((self.rollout_correction or {}).get("bypass_mode"))


@dataclass(frozen=True, eq=False)
class Order:
    step: int  # 0 during the warm-up
    objective: Objective
    notes: list[RowNote | None]  # for the rows of all ranks, in their order; None on padding
    examples: list[list[Example]]  # the demonstrations of each update
    example_weight: float  # of those without their own
    folder: str  # for a batch that is not finite
    skipped_pass: SkippedPass | None = None
