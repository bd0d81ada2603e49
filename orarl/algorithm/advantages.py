"""Advantages of whole groups, before any row is dropped: OraRL's, the baselines', and the scaling of their rewards."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from orarl.algorithm.groups import Floats, Groups
from orarl.config import EPS, OraRLConfig

MAX_GAIN = 4.0


@dataclass(frozen=True)
class Advantages:
    values: Floats  # (rows,)
    gap_weight: Floats  # (groups,), in [0, 1]: how far the rollouts score below their oracle
    metrics: dict[str, float]


def compute_advantages(groups: Groups, rewards: Floats, scores: Floats, config: OraRLConfig) -> Advantages:
    """Centre the rollouts on their own mean, so that the oracle cannot make a good one negative.

    `rewards` and `scores` (the rewards before any KL penalty) are on the scale of [0, 1]. With the default settings:

        reward       0.2    0.4    0.6   oracle 1
        centred     -0.2    0      0.2
        advantage   -0.21  -0.01   0.22  0.26

    The gain of 1.14 enlarges the positive value, and the rollouts are centred again. Their gap of 0.6 would give the
    oracle 2 * 0.6**2 = 0.72, which is capped at 1.2 times the best rollout's advantage.
    """
    rollouts = groups.policy
    sampled = ~groups.is_oracle

    # Without an oracle the two spreads are the same, so the gain is 1.
    spread_ratio = groups.sd(rewards) / (rollouts.sd(rewards[sampled]) + EPS)
    gain = np.clip(spread_ratio**config.gain_gamma, 1.0, MAX_GAIN)
    centred = rollouts.centre(rewards[sampled])
    rollout_advantages = rollouts.centre(np.where(centred > 0, gain[rollouts.of_row] * centred, centred))

    oracle_score = groups.oracle_value(scores)
    gap = rollouts.mean(oracle_score[rollouts.of_row] - scores[sampled])
    # A score below the range must not flip the sign of the gap.
    gap_weight = np.clip(gap / (np.maximum(oracle_score, 0.0) + EPS), 0.0, 1.0) ** config.oracle_gap_beta
    raw = config.oracle_scale * gap_weight
    best = np.maximum(rollouts.max(rollout_advantages), 0.0)

    oracle_stats = {"oracle_gap_weight_mean": gap_weight, "oracle_advantage_raw_mean": raw}
    oracle_advantage = raw
    if config.oracle_cap_ratio is not None:
        cap = np.clip(config.oracle_cap_ratio * best, config.oracle_cap_min, config.oracle_cap_max)
        oracle_advantage = np.minimum(raw, cap)
        oracle_stats["oracle_cap_mean"] = cap
    oracle_stats["oracle_advantage_capped_mean"] = oracle_advantage
    oracle_stats["oracle_cap_applied_fraction"] = (oracle_advantage < raw).astype(np.float64)

    values = oracle_advantage[groups.of_row]
    values[sampled] = rollout_advantages
    metrics = {
        "groups": float(len(groups.ids)),
        "directional_gain_mean": float(gain.mean()),
        "directional_gain_max": float(gain.max()),
        "best_positive_advantage_mean": float(best.mean()),
        **groups.oracle_means(oracle_stats),
    }
    return Advantages(values, gap_weight, metrics)


def weigh_boost(groups: Groups, scores: Floats, gap_weight: Floats, name: str) -> Floats:
    """Return the share of `oracle_boost` that each group's oracle gets. With an oracle of 1:

    rollouts        gap    shortfall
    0    0    0     1      1
    0    0    1     0.44   0.67
    0.1  0.4  0.7   0.36   0.6
    """
    if name == "gap":
        return gap_weight
    return np.clip(groups.oracle_value(scores) - groups.policy.mean(scores[~groups.is_oracle]), 0.0, 1.0)


def baseline_advantages(groups: Groups, rewards: Floats, name: str) -> Advantages:
    """Treat the oracle as one more rollout for `grpo`, or give each oracle 1 and each rollout 0 for `sft`."""
    if name == "grpo":
        values = groups.centre(rewards) / (groups.sd(rewards) + EPS)[groups.of_row]
    else:
        values = groups.is_oracle.astype(np.float64)
    return Advantages(values, np.zeros(len(groups.ids)), {"groups": float(len(groups.ids))})


def scale_per_task(advantages: Floats, tasks: Sequence[str], floor: float) -> tuple[Floats, dict[str, float]]:
    """Centre each task's advantages and divide them by max(population standard deviation, floor).

    For example, 0.1 and 0.5 become -1 and 1. A task's only row is not centred, because that would make it 0.
    """
    groups = Groups.from_rows(tasks, np.zeros(len(tasks), bool))
    centred = groups.centre(advantages)
    spread = groups.rms(centred)
    divisor = np.maximum(spread, floor)
    scaled = np.where(groups.sizes[groups.of_row] == 1, advantages, centred) / divisor[groups.of_row]
    stats = {"std_before": spread, "std_after": spread / divisor}
    return scaled, {
        f"scaling/{task}/{name}": float(values[number])
        for name, values in stats.items()
        for number, task in enumerate(groups.ids)
    }
