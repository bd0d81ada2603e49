"""The names under which our trainers and our worker exchange values in verl's batches and metrics."""

from dataclasses import dataclass
from typing import Any

# The tokens that `token-mean` divides by. V1 counts those that rollout correction rejects; this column makes
# RayPPOTrainer do the same.
COUNTED_TOKENS = "orarl_counted_tokens"
SKIPPED_PASS = "orarl_skipped_pass"
ONE_ROW_AT_A_TIME = "orarl_one_row_at_a_time"  # A batch with this option gets a micro-batch for each row.
DESCRIBES_ENTROPY = "orarl_describes_entropy"  # A batch with this option gets the entropy among its outputs.
# verl files every metric of an update under `actor/`. The trainers remove that prefix from names that start like this.
OWN_METRICS = ("opd/", "anchor/", "offline/", "teacher/", "guards/", "speed/")
WHOLE_NAME = "="  # marks one of verl's own metric names, which must not get the prefix either
SAMPLER_METRICS = ("actor/entropy", "training/rollout_", "rollout_corr/")  # the old pass's metrics start like this


@dataclass(frozen=True)
class SkippedPass:
    """Tells the worker that there was no old pass, so the update must do what verl would have done with one."""

    rollout_correction: dict[str, Any] | None  # verl's settings
