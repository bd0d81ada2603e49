"""One step on the driver, for every host. The host's log-prob passes fall in its middle, so it has two phases:

    before the passes    scored rows -> screened rows -> rewards -> plan -> the rows that get the passes
    after the passes     advantages -> placed updates -> instructions for the workers

Rows are known by their number in `ScoredRows`. A host's adapter only moves the rows that these numbers name.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from orarl.algorithm.groups import Floats, Ints
from orarl.algorithm.plan import StepPlan
from orarl.training.instructions import Instructions, write_instructions
from orarl.training.placement import Dealer, Placement
from orarl.training.planning import make_plan, split_into_updates
from orarl.training.rows import ScoredRows
from orarl.training.run import TrainingRun
from orarl.training.screening import Screened, screen


@dataclass(frozen=True, eq=False)
class Step:
    screened: Screened
    plan: StepPlan | None  # None while it waits for the KL penalty in the reward
    passed: Ints  # the rows that get the old and the reference pass


@dataclass(frozen=True, eq=False)
class Update:
    plan: StepPlan
    placement: Placement
    instructions: Instructions


def before_passes(run: TrainingRun, number: int, rows: ScoredRows, metrics: dict[str, Any]) -> Step:
    """Choose the rows that need log-probs. A run's first step has the `number` 1. The host will log `metrics`."""
    screened = screen(run, number, rows, metrics)
    if run.has_kl_in_reward:  # The plan needs the passes, so they cannot be only of the rows that it keeps.
        return Step(screened, None, np.flatnonzero(screened.is_usable | ~screened.groups.is_oracle))
    plan = make_plan(run, screened, penalties=np.zeros(len(rows.scores)))
    return Step(screened, plan, plan.keep)


def after_passes(
    run: TrainingRun, step: Step, dealer: Dealer, kl: Floats | None = None, advantages: Floats | None = None
) -> Update:
    """Decide what each rank trains on.

    Args:
        kl: the KL penalty of each passed row, if the reward has one.
        advantages: each row's advantage, if the host's own estimator has computed them.
    """
    screened, plan = step.screened, step.plan
    if plan is None:
        penalties = np.zeros(len(screened.scores))
        penalties[step.passed] = kl
        plan = make_plan(run, screened, screened.groups.finite_column("KL penalties", penalties))
    if advantages is not None:
        plan = replace(plan, advantages=advantages, advantages_before_selection=advantages)
    if run.group_log is not None:
        run.group_log.add(
            screened.number, screened.prompts, screened.groups, screened.scores, plan, screened.read_texts
        )
    updates = split_into_updates(run, screened, plan)
    placement = dealer.deal(screened.rows, updates)
    return Update(plan, placement, write_instructions(run, screened, placement, len(updates)))
