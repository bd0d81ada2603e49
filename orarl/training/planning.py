"""Turns a step's screened rows into rewards, and those into the rows that train and their advantages."""

from dataclasses import replace

import numpy as np
import torch

from orarl.algorithm.advantages import scale_per_task
from orarl.algorithm.groups import Flags, Floats, Groups, Ints
from orarl.algorithm.plan import PlainGroups, StepPlan, describe_advantages, describe_groups, plan_groups, to_unit_range
from orarl.training.run import TrainingRun
from orarl.training.screening import Screened, find_ranges


def _normalise(run: TrainingRun, step: Screened) -> tuple[Floats, Floats]:
    """Return each row's reward in [0, 1], and the width of its group's range. Scores are normalised only here."""
    groups, scores = step.groups, step.scores
    lowest, highest, has_range = find_ranges(step.prompts, groups, scores)
    if step.uses_oracles:
        lowest = lowest - run.max_penalty * has_range
    if not run.settings.has_reward_range:  # A range that is only assumed must not enlarge a group's advantages.
        lowest = np.minimum(lowest, -groups.max(-scores)[groups.of_row])
        highest = np.maximum(highest, groups.max(scores)[groups.of_row])
    return to_unit_range(scores, lowest, highest), highest - lowest


def make_plan(run: TrainingRun, step: Screened, penalties: Floats) -> StepPlan:
    """Plan the usable rows. The others are dropped, and have an advantage of 0 before the selection."""
    rewards, widths = _normalise(run, step)
    usable, method, scaling = np.flatnonzero(step.is_usable), run.settings.method, step.objective.scaling
    groups = Groups.from_rows(step.groups.of_row[usable], step.groups.is_oracle[usable])
    is_withheld = np.array([prompt.is_withheld for prompt in step.prompts])
    is_plain = is_withheld & ~step.groups.take(usable).has_oracle  # These groups train as in GRPO.
    has_the_paper_s_scale = method.advantages == "orarl" and not (method.oracle_boost or scaling.per_task)
    if groups.has_oracle.any() and has_the_paper_s_scale:  # GRPO's advantages would outweigh the oracles.
        is_plain[:] = False
    if step.uses_oracles:
        penalised, plain = rewards - penalties / widths, None
        if step.objective.teacher_weights:  # A teacher has something to say of every row.
            method = replace(method, drop_weightless=False)
        if is_plain.any():
            plain = PlainGroups(is_plain[np.array(groups.ids)], _compute_grpo(run, step, penalties)[usable])
        plan = plan_groups(groups, penalised[usable], rewards[usable], method, plain)
        step.metrics["groups/oracle_boost"] = float(method.oracle_boost)
    else:
        advantages = _compute_grpo(run, step, penalties)
        plan = StepPlan(np.arange(len(advantages)), advantages, advantages, {})
    step.metrics.update(plan.metrics | describe_groups(groups, rewards[usable], plan))

    before_selection = np.zeros(len(penalties))
    before_selection[usable] = plan.advantages_before_selection
    plan = replace(plan, keep=usable[plan.keep], advantages_before_selection=before_selection)
    is_scaled = ~is_plain[step.groups.of_row[plan.keep]]
    return _scale_per_task(step, plan, is_scaled) if scaling.per_task and is_scaled.any() else plan


def split_into_updates(run: TrainingRun, step: Screened, plan: StepPlan) -> list[Ints]:
    """Return the kept rows of each update, in the order of the data. Prompts that came back add no update."""
    new_prompts = sum(not prompt.has_returned for prompt in step.prompts)
    update_of_row = step.groups.of_row[plan.keep] % new_prompts // run.prompts_per_update
    return [plan.keep[update_of_row == number] for number in np.unique(update_of_row)]


def _scale_per_task(step: Screened, plan: StepPlan, is_scaled: Flags) -> StepPlan:
    """Standardise the advantages of these kept rows within each task."""
    advantages = plan.advantages.copy()
    tasks = [step.prompts[group].task for group in step.groups.of_row[plan.keep[is_scaled]]]
    advantages[is_scaled], metrics = scale_per_task(advantages[is_scaled], tasks, step.objective.scaling.floor)
    step.metrics.update(metrics)
    if step.uses_oracles:
        step.metrics.update(describe_advantages(step.groups.is_oracle[plan.keep], advantages))
    return replace(plan, advantages=advantages)


def _compute_grpo(run: TrainingRun, step: Screened, penalties: Floats) -> Floats:
    """Return the advantage that the host's own estimator gives each usable rollout, and 0 for other rows.

    A group's only rollout has no baseline, so its advantage is its score, as in verl. EasyR1 would refuse it.
    Under adaptive sampling, such a rollout only checks a solved prompt, and has no advantage.
    """
    is_rollout = step.is_usable & ~step.groups.is_oracle
    is_alone = step.groups.sum(is_rollout)[step.groups.of_row] == 1
    advantages = np.where(is_rollout & ~(is_alone & step.is_adaptive), step.scores - penalties, 0.0)
    if len(rows := np.flatnonzero(is_rollout & ~is_alone)):
        column = torch.tensor(advantages[rows]).float()[:, None]
        advantages[rows] = run.grpo(column, torch.ones_like(column), step.groups.of_row[rows])[0][:, 0]
    return advantages
