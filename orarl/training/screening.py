"""Finds the rows of a step that cannot be planned: bad oracles, and groups that lost all their rollouts."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from orarl.algorithm.groups import Flags, Floats, Groups, Ints
from orarl.config import Objective
from orarl.oracles.oracle import SCORE_TOLERANCE, refuse_mostly_bad
from orarl.training.rows import Prompt, RowKind, ScoredRows
from orarl.training.run import TrainingRun

logger = logging.getLogger(__name__)

_ALIKE_WITHIN = 0.1  # Rewards this close count as alike, since the format alone often earns as much.


@dataclass(frozen=True, eq=False, kw_only=True)
class Screened:
    number: int  # of the step
    rows: ScoredRows
    prompts: Sequence[Prompt]  # each with the verdict on its oracle
    groups: Groups
    scores: Floats
    is_usable: Flags  # (rows,)
    metrics: dict[str, Any]  # the host's, to which every stage adds
    read_texts: Callable[[Ints], list[str]]
    # A stage of distillation changes these from step to step.
    objective: Objective
    rate: float | None
    uses_oracles: bool
    is_adaptive: bool

    def rollouts(self, among: Ints | None = None) -> Ints:
        return np.flatnonzero(~self.groups.is_oracle) if among is None else among[~self.groups.is_oracle[among]]

    def oracles(self, among: Ints | None = None) -> Ints:
        return np.flatnonzero(self.groups.is_oracle) if among is None else among[self.groups.is_oracle[among]]

    def weigh_prompts_alike(self, metrics: dict[str, Any]) -> None:
        """Make the host's mean scores those that GRPO would log, in which every new prompt has as many rollouts."""
        if not self.is_adaptive:
            return
        rollouts, scores = self.groups.policy, self.scores[self.rollouts()]
        counts = np.array([not prompt.has_returned for prompt in self.prompts]) & (rollouts.sizes > 0)
        shift = float((rollouts.sum(scores)[counts] / rollouts.sizes[counts]).mean() - scores.mean())
        for name in metrics.keys() & {"critic/score/mean", "critic/rewards/mean"}:
            metrics[name] += shift


def screen(run: TrainingRun, number: int, rows: ScoredRows, metrics: dict[str, Any]) -> Screened:
    """Count what was lost, judge the oracles, and let the run remember what this step shows of them."""
    names = [f"prompt {place} of the step: {prompt.oracle.sample}" for place, prompt in enumerate(rows.prompts, 1)]
    groups = Groups(list(names), rows.prompt_of_row, np.array([kind is RowKind.ORACLE for kind in rows.kinds]))
    objective, rate, arrived = run.objective, run.memory.distillation_rate, groups.policy.sizes
    uses_oracles = run.uses_oracles and rate is None
    step = Screened(
        number=number,
        rows=rows,
        prompts=rows.prompts,
        groups=groups,
        scores=groups.finite_column("rewards", rows.scores),
        is_usable=np.ones(len(rows.scores), bool),
        metrics=metrics,
        read_texts=lambda numbers: run.memory.decode(rows.read_responses(numbers)),
        objective=objective,
        rate=rate,
        uses_oracles=uses_oracles,
        is_adaptive=uses_oracles and run.settings.sampling.adaptive,
    )
    metrics.update(run.lost.record(rows.prompts, arrived, arrived.tolist() if rows.asked is None else rows.asked))
    metrics.update({"orarl/rollouts_per_prompt": arrived.sum().item() / len(rows.prompts), **run.take_unlogged()})
    if objective.teacher_weights and objective.teacher.template is not None:
        metrics["teacher/annotations_missing"] = float(sum(not p.shows_annotation for p in rows.prompts))
    if not uses_oracles:
        return step

    lowest, highest, has_range = find_ranges(rows.prompts, groups, step.scores)
    is_success = ~groups.is_oracle & has_range & (step.scores >= highest - SCORE_TOLERANCE)
    step = _judge_oracles(run, replace(step, prompts=run.memory.watch(rows, groups)), highest - lowest, is_success)
    metrics.update(run.memory.remember(step.prompts, groups, is_success, rows.read_responses))
    if step.is_adaptive:
        run.memory.visits.observe(
            step.prompts, groups.policy, step.scores[step.rollouts()], is_success[step.rollouts()]
        )
        metrics["orarl/prompts_returned"] = float(sum(prompt.has_returned for prompt in step.prompts))
    return step


def find_ranges(prompts: Sequence[Prompt], groups: Groups, scores: Floats) -> tuple[Floats, Floats, Flags]:
    """Return each row's lowest and highest score, and whether those are known. Otherwise they are its group's own."""
    lowest, highest = np.array([prompt.reward_range for prompt in prompts], float)[groups.of_row].T
    has_range = np.isfinite(lowest)
    lowest, highest = np.where(has_range, [lowest, highest], groups.span(scores))
    return lowest, highest, has_range


def _judge_oracles(run: TrainingRun, step: Screened, widths: Floats, is_success: Flags) -> Screened:
    """Count and name what is left out. An earlier success is its group's oracle only if no rollout is one this time."""
    prompts, groups, scores, metrics = step.prompts, step.groups, step.scores, step.metrics
    oracle_scores = groups.oracle_value(scores)
    oracles = [
        prompt.oracle.scored(float(score) if is_present else None, prompt.reward_range[0])
        for prompt, score, is_present in zip(prompts, oracle_scores, groups.has_oracle, strict=True)
    ]
    judged = [replace(prompt, oracle=oracle) for prompt, oracle in zip(prompts, oracles, strict=True)]
    from_the_data = [prompt.replaced_oracle or prompt.oracle for prompt in judged]
    if step.number == 1:
        refuse_mostly_bad(from_the_data)
    metrics.update(run.ledger.record(from_the_data, [prompt.task for prompt in prompts]))
    is_own = np.array([prompt.replaced_oracle is not None for prompt in prompts])
    is_needless = is_own & (groups.sum(is_success) > 0)
    has_good_oracle = np.array([oracle.fault is None for oracle in oracles]) & ~is_needless
    metrics["orarl/oracles_own"] = float((is_own & has_good_oracle).sum())
    lead = groups.policy.max(scores[~groups.is_oracle]) - oracle_scores
    is_beaten = has_good_oracle & (lead > _ALIKE_WITHIN * groups.max(widths) + SCORE_TOLERANCE)
    has_good_oracle &= ~is_beaten
    metrics["orarl/oracles_beaten"] = float(is_beaten.sum())

    is_short = groups.policy.sizes == 0
    for number in np.flatnonzero(is_short):
        logger.warning("orarl: [%s] is left out, because all of its rollouts failed.", groups.ids[number])
    metrics["orarl/groups_left_out"] = float(is_short.sum())
    is_bad_oracle = groups.is_oracle & ~has_good_oracle[groups.of_row]
    return replace(step, prompts=judged, is_usable=~is_short[groups.of_row] & ~is_bad_oracle)
