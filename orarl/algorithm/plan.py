"""One step of OraRL, from rewards to the rows to train on, their advantages, and the metrics of the groups."""

import warnings
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from orarl.algorithm.advantages import baseline_advantages, compute_advantages, weigh_boost
from orarl.algorithm.correction import capture_references, correct_advantages
from orarl.algorithm.groups import Flags, Floats, Groups, Ints
from orarl.algorithm.selection import describe_selection, find_weighty, select_rows
from orarl.config import EPS, CorrectionConfig, OraRLConfig, trains_rollouts
from orarl.errors import OraRLError

LARGEST_REWARD = 1e30  # The hosts hold advantages in float32, and the formulas square them.
FAILS_UP_TO = 0.1  # A rollout with at most this reward has failed, since the format alone often earns a little.


@dataclass(frozen=True, eq=False)
class StepPlan:
    keep: Ints  # the numbers of the rows that train, in ascending order
    advantages: Floats  # one for each kept row
    advantages_before_selection: Floats  # one for each row of the input
    metrics: dict[str, float]

    @property
    def advantage_of_row(self) -> Floats:
        """The advantage that each row of the input trains with, which is 0 for a dropped row."""
        advantages = np.zeros(len(self.advantages_before_selection))
        advantages[self.keep] = self.advantages
        return advantages


class PlainGroups(NamedTuple):
    """The groups that train as in GRPO: on all their rollouts, with advantages that the caller gives."""

    is_plain: Flags  # (groups,)
    advantages: Floats  # (rows,); only those of the plain groups are read


def plan_step(rewards: Any, group_ids: Any, is_oracle: Any, config: OraRLConfig, *, scores: Any = None) -> StepPlan:
    """Compute advantages, select rows and correct the survivors (Li et al., arXiv 2608.20492).

    Args:
        rewards: one number per row, as a list, array or tensor like the other columns.
        group_ids: rows with the same id answer the same prompt; they need not be adjacent.
        is_oracle: true on at most one row of each group. Every oracle is kept.
        config: the method's settings.
        scores: the rewards before a KL penalty, where there is one.

    Raises:
        OraRLError: a group has a reward that is not finite or is huge, two oracles or no sampled row.
    """
    groups = Groups.from_rows(group_ids, is_oracle)
    rewards = groups.finite_column("rewards", rewards)
    scores = rewards if scores is None else groups.finite_column("scores", scores)
    lowest, highest = config.reward_range
    return plan_groups(groups, to_unit_range(rewards, lowest, highest), to_unit_range(scores, lowest, highest), config)


def plan_groups(
    groups: Groups, rewards: Floats, unpenalised: Floats, config: OraRLConfig, plain: PlainGroups | None = None
) -> StepPlan:
    """Plan rows whose `rewards` are already normalised. `unpenalised` holds the rewards before any KL penalty."""
    is_huge = np.maximum(abs(rewards), abs(unpenalised)) > LARGEST_REWARD
    groups.refuse(groups.sum(is_huge) > 0, f"has a reward of over {LARGEST_REWARD:g} times the width of reward_range")
    outside = (unpenalised < -EPS) | (unpenalised > 1 + EPS)
    if outside.any():
        warnings.warn(  # no figures in the text, so that Python shows it once and not at every step
            "Some scores lie outside reward_range, which misjudges the oracle's lead. "
            "Set algorithm.orarl.reward_range to the reward function's lowest and highest score.",
            stacklevel=3,
        )

    if config.advantages == "orarl":
        advantages = compute_advantages(groups, rewards, unpenalised, config)
    else:
        advantages = baseline_advantages(groups, rewards, config.advantages)
    plain = plain or PlainGroups(np.zeros(len(groups.ids), bool), advantages.values)
    is_plain_row = plain.is_plain[groups.of_row]
    before = np.where(is_plain_row, plain.advantages, advantages.values)
    selection = select_rows(groups, before, config, plain.is_plain)
    kept, values = groups.take(selection.keep), before[selection.keep]
    metrics = {f"orarl/{name}": value for name, value in advantages.metrics.items()}
    metrics["orarl/reward_out_of_range_fraction"] = float(outside.mean())

    if config.correct and trains_rollouts(config):
        references = capture_references(groups, before, unpenalised)
        options = CorrectionConfig(config.rms_match, config.rms_min_scale, config.sigma_floor)
        correction = correct_advantages(kept, values, references, options)
        values = np.where(is_plain_row[selection.keep], values, correction.advantages)
        metrics |= correction.metrics

    boost = config.oracle_boost * weigh_boost(groups, unpenalised, advantages.gap_weight, config.boost_weight)
    if config.oracle_boost:
        metrics |= groups.oracle_means({"orarl/oracle_boost_mean": boost})
    values = values + np.where(kept.is_oracle, boost[kept.of_row], 0.0)
    if not (np.isfinite(values).all() and np.isfinite(before).all()):
        raise OraRLError("The advantages overflow. Lower oracle_scale, oracle_boost or the oracle's cap.")
    if config.drop_weightless and trains_rollouts(config):
        is_weighty = find_weighty(kept, values)
        selection, values = replace(selection, keep=selection.keep[is_weighty]), values[is_weighty]
        metrics["orarl/weightless_rows"] = float((~is_weighty).sum())
    metrics |= {f"orarl/{name}": value for name, value in describe_selection(groups, before, selection).items()}
    metrics |= describe_advantages(groups.is_oracle[selection.keep], values)
    return StepPlan(selection.keep, values, before, metrics)


def describe_advantages(is_oracle: Flags, advantages: Floats) -> dict[str, float]:
    """Return the metrics of the advantages that the kept rows train with."""
    means = {"oracle_advantage_mean": advantages[is_oracle], "abs_advantage_kept_mean": abs(advantages)}
    return {f"orarl/{name}": float(values.mean()) for name, values in means.items() if len(values)}


def to_unit_range(scores: Floats, lowest: float | Floats, highest: float | Floats) -> Floats:
    """Turn scores into rewards, which the formulas assume to lie in [0, 1]. Nothing is clipped."""
    return (scores - lowest) / (highest - lowest)


def describe_groups(groups: Groups, scores: Floats, plan: StepPlan) -> dict[str, float]:
    """Count failed groups and punished rollouts. `scores` are in [0, 1], and `plan` has the rows of `groups`.

    A *better* rollout is above the mean of its group's rollouts, and is *punished* if its advantage is negative.
    """
    sampled = ~groups.is_oracle
    rollouts = groups.policy
    present = rollouts.sizes > 0
    metrics = {"all_failed_fraction": float((rollouts.max(scores[sampled])[present] <= FAILS_UP_TO + EPS).mean())}
    if groups.is_oracle.any():
        is_better, is_punished, is_kept = np.zeros((3, len(scores)), bool)
        with np.errstate(invalid="ignore"):  # A group may have lost all its rows.
            is_better[sampled] = rollouts.centre(scores[sampled]) > EPS
            by_plain_row = is_better & (groups.centre(scores) < -EPS)
        is_kept[plan.keep] = True
        is_punished[plan.keep] = plan.advantages < -EPS
        counts = {"rollouts": is_better, "punished_by_plain_row": by_plain_row}
        counts |= {"kept": is_better & is_kept, "punished": is_better & is_punished}
        metrics |= {f"better_{name}": float(flags.sum()) for name, flags in counts.items()}
        for part, whole in (("punished_by_plain_row", "rollouts"), ("punished", "kept")):
            if counts[whole].any():
                metrics[f"better_{part}_fraction"] = float(counts[part].sum() / counts[whole].sum())
    return {f"groups/{name}": value for name, value in metrics.items()}
