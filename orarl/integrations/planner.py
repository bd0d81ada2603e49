"""From a trainer's scored rows to `plan_step` and back. A host's adapter only moves data to and from here."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from orarl.algorithm.groups import Floats, Groups, Ints
from orarl.algorithm.plan import StepPlan, plan_step, to_unit_range
from orarl.config import Settings, min_policy_rows
from orarl.errors import OraRLError
from orarl.integrations.oracle_row import Oracle, OracleLedger

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Prompt:
    """One group of a step."""

    oracle: Oracle
    scorer_range: tuple[float, float] = (0, 1)  # used where the user set no `reward_range`


class Planner:
    def __init__(self, settings: Settings, max_penalty: float = 0.0) -> None:
        """`max_penalty` is the most that the host takes off a score after the reward function, as for its length."""
        self._settings, self._max_penalty = settings, max_penalty
        self._ledger = OracleLedger()

    def plan(
        self, prompts: Sequence[Prompt], prompt_of_row: Ints, is_oracle: Sequence[bool], scores: Floats
    ) -> StepPlan:
        """Leave out bad oracles and groups that lost too many rollouts, then plan the other rows.

        The result numbers the rows as they were given; one that was left out has an advantage of 0.
        """
        config, has_range = self._settings.method, self._settings.has_reward_range
        names = [f"prompt {number} of the step: {prompt.oracle.sample}" for number, prompt in enumerate(prompts, 1)]
        groups = Groups(list(names), prompt_of_row, np.asarray(is_oracle, bool))
        scores = groups.finite_column("rewards", scores)
        lowest, highest = np.array([config.reward_range if has_range else p.scorer_range for p in prompts]).T

        oracle_scores = groups.oracle_value(scores)
        oracles = [
            prompt.oracle.scored(float(score) if present else None, float(bottom))
            for prompt, score, present, bottom in zip(prompts, oracle_scores, groups.has_oracle, lowest, strict=True)
        ]
        metrics = self._ledger.record(oracles)
        usable = np.array([oracle.fault is None for oracle in oracles])
        beaten = usable & (groups.policy.max(scores[~groups.is_oracle]) > oracle_scores)
        metrics["orarl/oracles_beaten"] = float(beaten.sum())

        short = groups.policy.sizes < min_policy_rows(config)
        if short.all():
            raise OraRLError(
                "So many rollouts failed that no group is left to train on. Their errors are logged above."
            )
        for number in np.flatnonzero(short):
            logger.warning("orarl: [%s] is left out, because too many of its rollouts failed.", names[number])
        metrics["orarl/groups_left_out"] = float(short.sum())

        rows = np.flatnonzero(~short[prompt_of_row] & (usable[prompt_of_row] | ~groups.is_oracle))
        # A batch may mix scorers with different ranges, which one config cannot hold.
        scores = to_unit_range(scores, lowest[prompt_of_row] - self._max_penalty, highest[prompt_of_row])
        unit_config = replace(config, reward_range=(0, 1))
        plan = plan_step(scores[rows], prompt_of_row[rows], groups.is_oracle[rows], unit_config)
        before_selection = np.zeros(len(scores))
        before_selection[rows] = plan.advantages_before_selection
        return StepPlan(rows[plan.keep], plan.advantages, before_selection, metrics | plan.metrics)
