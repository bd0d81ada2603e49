"""From a trainer's scored rows to `plan_step` and back. A host's adapter only moves data to and from here."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from orarl.algorithm.diagnostics import describe_groups
from orarl.algorithm.groups import Flags, Floats, Groups, Ints
from orarl.algorithm.plan import StepPlan, plan_step, to_unit_range
from orarl.config import OraRLConfig, min_policy_rows
from orarl.errors import OraRLError
from orarl.oracles.oracle import Oracle, OracleLedger, refuse_mostly_bad

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Prompt:
    """One group of a step."""

    oracle: Oracle
    reward_range: tuple[float, float] = (0, 1)
    task: str = ""  # its `data_source`
    teacher_prompt: list[int] | None = None  # where it is not the student's
    text: str = ""  # of its messages


def name_groups(prompts: Sequence[Prompt], prompt_of_row: Ints, is_oracle: Sequence[bool]) -> Groups:
    """With ids by which errors name the samples."""
    names = (f"prompt {number} of the step: {prompt.oracle.sample}" for number, prompt in enumerate(prompts, 1))
    return Groups(list(names), prompt_of_row, np.asarray(is_oracle, bool))


@dataclass(frozen=True, eq=False)
class ScoredRows:
    """A step's rows once their scores are known. A KL penalty, where there is one, is known only later."""

    groups: Groups
    usable: Flags  # false on bad oracles, and on groups that lost too many rollouts
    scores: Floats
    ranges: Floats  # (rows, 2): a batch may mix scorers with different ranges, which one config cannot hold
    config: OraRLConfig
    metrics: dict[str, float]

    def plan(self, penalties: Floats | float = 0.0) -> StepPlan:
        """Plan the usable rows. The result numbers the rows as they were given; the others have an advantage of 0."""
        rows = np.flatnonzero(self.usable)
        rewards = self.groups.finite_column("rewards after the KL penalty", self.scores - penalties)
        plan = plan_step(
            to_unit_range(rewards, *self.ranges.T)[rows],
            self.groups.of_row[rows],
            self.groups.is_oracle[rows],
            replace(self.config, reward_range=(0, 1)),
            scores=to_unit_range(self.scores, *self.ranges.T)[rows],
        )
        before_selection = np.zeros(len(self.scores))
        before_selection[rows] = plan.advantages_before_selection
        metrics = describe_groups(self.groups.take(rows), to_unit_range(self.scores, *self.ranges.T)[rows], plan)
        metrics |= self.metrics | plan.metrics | {"groups/oracle_boost": float(self.config.oracle_boost)}
        return StepPlan(rows[plan.keep], plan.advantages, before_selection, metrics)


class Planner:
    def __init__(self, config: OraRLConfig, max_penalty: float = 0.0) -> None:
        """`max_penalty` is the most that the host takes off a score after the reward function, as for its length."""
        self._config, self._max_penalty = config, max_penalty
        self._ledger = OracleLedger()

    def screen(
        self, prompts: Sequence[Prompt], prompt_of_row: Ints, is_oracle: Sequence[bool], scores: Floats, step: int
    ) -> ScoredRows:
        """Find, count and name bad oracles and groups that lost too many rollouts. A run's first `step` is 1."""
        groups = name_groups(prompts, prompt_of_row, is_oracle)
        scores = groups.finite_column("rewards", scores)
        lowest, highest = np.array([prompt.reward_range for prompt in prompts]).T

        oracle_scores = groups.oracle_value(scores)
        oracles = [
            prompt.oracle.scored(float(score) if present else None, float(bottom))
            for prompt, score, present, bottom in zip(prompts, oracle_scores, groups.has_oracle, lowest, strict=True)
        ]
        if step == 1:
            refuse_mostly_bad(oracles)
        metrics = self._ledger.record(oracles)
        usable = np.array([oracle.fault is None for oracle in oracles])
        beaten = usable & (groups.policy.max(scores[~groups.is_oracle]) > oracle_scores)
        metrics["orarl/oracles_beaten"] = float(beaten.sum())

        short = groups.policy.sizes < min_policy_rows(self._config)
        if short.all():
            raise OraRLError(
                "So many rollouts failed that no group is left to train on. Their errors are logged above."
            )
        for number in np.flatnonzero(short):
            logger.warning("orarl: [%s] is left out, because too many of its rollouts failed.", groups.ids[number])
        metrics["orarl/groups_left_out"] = float(short.sum())

        usable_rows = ~short[prompt_of_row] & (usable[prompt_of_row] | ~groups.is_oracle)
        ranges = np.stack([lowest - self._max_penalty, highest], axis=1)[prompt_of_row]
        return ScoredRows(groups, usable_rows, scores, ranges, self._config, metrics)
