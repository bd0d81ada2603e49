"""Dropping rows shifts a group's mean advantage and inflates its size. The correction undoes both."""

from dataclasses import dataclass

import numpy as np

from orarl.algorithm.groups import Floats, Groups
from orarl.config import CorrectionConfig
from orarl.config.validation import NonNegative, PositiveCount, Validated


@dataclass(frozen=True)
class PostSelectionReference(Validated):
    """The statistics of one group's rollouts, taken before any row was dropped."""

    policy_rms: NonNegative  # the root mean square of their advantages
    sigma_policy: NonNegative  # the standard deviation of their scores
    policy_rows: PositiveCount


@dataclass(frozen=True)
class References:
    """The statistics of `PostSelectionReference` for all groups at once. Each field has the shape (groups,)."""

    policy_rms: Floats
    sigma_policy: Floats


@dataclass(frozen=True)
class Correction:
    advantages: Floats  # (kept rows,)
    means: dict[str, float]  # statistics averaged over groups
    metrics: dict[str, float]  # `means` and the batch's totals, under their logged names


def capture_references(groups: Groups, advantages: Floats, scores: Floats) -> References:
    sampled = ~groups.is_oracle
    return References(groups.policy.rms(advantages[sampled]), groups.policy.sd(scores[sampled]))


def correct_advantages(kept: Groups, before: Floats, references: References, config: CorrectionConfig) -> Correction:
    """Centre the kept advantages, lift a negative oracle to 0, and shrink them towards the reference's RMS.

    With a reference RMS of 0.1:

        row        rollout  rollout  oracle
        before      0.7     -0.2     0.1
        centred     0.5     -0.4    -0.1
        lifted      0.45    -0.45    0       the rollouts share what the oracle gains
        after       0.12    -0.12    0       times 0.1 / 0.37, the ratio of the two RMS
    """
    centred = kept.centre(before)

    deficit = np.minimum(kept.oracle_value(centred), 0.0)
    shift = np.where(kept.is_oracle, -deficit[kept.of_row], (deficit / kept.policy.sizes)[kept.of_row])
    projected = centred + shift

    # Near-equal rewards have a reference near 0, which would silence the oracle where it is the only signal.
    fallback = references.sigma_policy < config.sigma_policy_floor
    rms = kept.rms(projected)
    matched = np.clip(references.policy_rms / (rms + config.eps), config.rms_min_scale, 1.0)
    scale = np.where(config.rms_match & ~fallback & (rms > config.eps), matched, 1.0)
    after = scale[kept.of_row] * projected

    stats = {
        "active_mean_before": kept.mean(before),
        "active_rms_before": kept.rms(before),
        "active_mean_after": kept.mean(after),
        "active_rms_after": kept.rms(after),
        "policy_rms_reference": references.policy_rms,
        "rms_scale": scale,
        "oracle_sign_projection": deficit < 0,
        "small_sigma_fallback": fallback,
        "active_rows": kept.sizes,
        "active_policy_rows": kept.policy.sizes,
    }
    means = {name: float(values.mean()) for name, values in stats.items()}
    means |= kept.oracle_means({"oracle_advantage_after": kept.oracle_value(after)})
    logged = {"groups": float(len(kept.ids)), "rms_match": float(config.rms_match), **means}
    return Correction(after, means, {f"orarl/post_selection_{name}": value for name, value in logged.items()})
