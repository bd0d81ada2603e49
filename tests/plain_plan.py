"""The plan of a step as docs/method.md defines it: one group at a time, in plain Python, with no code of orarl.

The reference gradients are built on this, so that a mistake in `plan_step` cannot cancel out.
"""

from collections import defaultdict
from dataclasses import dataclass
from math import sqrt
from statistics import mean, stdev

EPSILON = 1e-6
RANKING_STEP = 1e-7  # advantages that round to the same multiple of this are tied


@dataclass(frozen=True)
class Method:
    """The published defaults, written out so that a change to the product's defaults shows."""

    gain_gamma: float = 0.25
    oracle_scale: float = 2
    oracle_gap_beta: float = 2
    oracle_cap_ratio: float | None = 1.2
    oracle_cap_min: float = 0.05
    oracle_cap_max: float = 1
    keep_positive: int = 1
    keep_negative: int = 2
    rms_match: bool = True
    rms_min_scale: float = 0.25
    sigma_floor: float = 0.001
    prune: bool = True
    correct: bool = True
    oracle_boost: float = 0
    boost_weight: str = "gap"


def plain_plan(scores, group_ids, is_oracle, penalties=None, **settings):
    """Return the advantage of each kept row, by the row's number.

    The scores lie in [0, 1]. `penalties` holds each row's KL penalty, and `settings` are fields of `Method`.
    """
    method = Method(**settings)
    penalised = list(scores)
    if penalties is not None:
        penalised = [score - penalty for score, penalty in zip(scores, penalties, strict=True)]

    rollouts_of, oracle_of = defaultdict(list), {}
    for row, (group, flag) in enumerate(zip(group_ids, is_oracle, strict=True)):
        if flag:
            oracle_of[group] = row
        else:
            rollouts_of[group].append(row)

    kept = {}
    for group, rollouts in rollouts_of.items():
        kept |= plan_group(rollouts, oracle_of.get(group), scores, penalised, method)
    return dict(sorted(kept.items()))


def plan_group(rollouts, oracle, scores, penalised, method):
    """`rollouts` and `oracle` are row numbers. A group without an oracle has None for it."""
    rewards = [penalised[row] for row in rollouts]
    gain = 1
    if oracle is not None:
        gain = clip((sd([*rewards, penalised[oracle]]) / (sd(rewards) + EPSILON)) ** method.gain_gamma, 1, 4)
    amplified = [gain * value if value > 0 else value for value in centre(rewards)]
    advantages = dict(zip(rollouts, centre(amplified), strict=True))

    chosen = select(advantages, method, has_oracle=oracle is not None)
    kept = {row: advantages[row] for row in chosen}
    sampled_scores = [scores[row] for row in rollouts]
    if oracle is not None:
        gap = (scores[oracle] - mean(sampled_scores)) / (scores[oracle] + EPSILON)
        gap_weight = clip(gap, 0, 1) ** method.oracle_gap_beta
        kept[oracle] = capped(method.oracle_scale * gap_weight, max(0, *advantages.values()), method)

    if method.correct:
        kept = correct(kept, oracle, rms(advantages.values()), sd(sampled_scores), method)
    if oracle is not None:
        shortfall = clip(scores[oracle] - sum(sampled_scores) / len(sampled_scores), 0, 1)
        weights = {"gap": gap_weight, "shortfall": shortfall}
        kept[oracle] += method.oracle_boost * weights[method.boost_weight]
    return kept


def capped(oracle_advantage, best_advantage, method):
    if method.oracle_cap_ratio is None:
        return oracle_advantage
    cap = clip(method.oracle_cap_ratio * best_advantage, method.oracle_cap_min, method.oracle_cap_max)
    return min(oracle_advantage, cap)


def select(advantages, method, has_oracle):
    """Return the rollouts that train. One more takes the place of a missing oracle."""
    if not method.prune:
        return list(advantages)
    steps = {row: round(advantage / RANKING_STEP) for row, advantage in advantages.items()}
    ranked = sorted(steps, key=lambda row: (-abs(steps[row]), row))
    chosen = [row for row in ranked if steps[row] > 0][: method.keep_positive]
    chosen += [row for row in ranked if steps[row] < 0][: method.keep_negative]
    vacancies = method.keep_positive + method.keep_negative - len(chosen)
    if not has_oracle:
        vacancies += 1
    return chosen + [row for row in ranked if row not in chosen][:vacancies]


def correct(kept, oracle, policy_rms, sigma_policy, method):
    centred = dict(zip(kept, centre(list(kept.values())), strict=True))
    if oracle is not None and centred[oracle] < 0:
        share = centred[oracle] / (len(centred) - 1)
        centred = {row: value + share for row, value in centred.items()}
        centred[oracle] = 0

    size, scale = rms(centred.values()), 1
    if method.rms_match and sigma_policy >= method.sigma_floor and size > EPSILON:
        scale = clip(policy_rms / (size + EPSILON), method.rms_min_scale, 1)
    return {row: scale * value for row, value in centred.items()}


def centre(values):
    middle = mean(values)
    return [value - middle for value in values]


def sd(values):
    return stdev(values) if len(values) > 1 else 0


def rms(values):
    return sqrt(mean(value**2 for value in values))


def clip(value, lowest, highest):
    return min(max(value, lowest), highest)
