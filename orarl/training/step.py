"""The rows of one training step, by number, and which of them each stage takes. Every host's trainer follows it."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from orarl.algorithm.groups import Floats, Ints
from orarl.algorithm.plan import StepPlan
from orarl.algorithm.scaling import scale_per_task
from orarl.config import Settings, trains_rollouts
from orarl.training.group_log import GroupLog
from orarl.training.grpo_rows import Estimator, GrpoRows
from orarl.training.post_selection import token_sum
from orarl.training.screening import Planner, Prompt, ScoredRows, name_groups


class Rows(NamedTuple):
    """A step's rollouts and oracles, as the host has scored them."""

    prompts: Sequence[Prompt]
    prompt_of_row: Ints
    is_oracle: Sequence[bool]
    scores: Floats
    lengths: Ints  # of prompt and response


@dataclass(frozen=True)
class RowNote:
    name: str  # for errors
    is_oracle: bool = False
    teacher_prompt: list[int] | None = None  # where it is not the student's


@dataclass(eq=False)
class Steps:
    """What the steps of a run have in common."""

    settings: Settings
    grpo: Estimator | None  # the host's, in a run without oracles
    prompts_per_update: int
    has_kl_in_reward: bool
    max_penalty: float = 0.0  # see `Planner`

    def __post_init__(self) -> None:
        self._planner = Planner(self.settings.method, self.max_penalty)

    def begin(self, number: int, rows: Rows, metrics: dict[str, Any]) -> "Step":
        """A run's first step has the `number` 1. `metrics` are the step's, which the host will log."""
        prompts, prompt_of_row, is_oracle, scores, lengths = rows
        scored: ScoredRows | GrpoRows
        if self.grpo is None:
            scored = self._planner.screen(prompts, prompt_of_row, is_oracle, scores, number)
        else:
            ranges = np.array([prompt.reward_range for prompt in prompts], float)[prompt_of_row]
            scored = GrpoRows(name_groups(prompts, prompt_of_row, is_oracle), scores, ranges, self.grpo)
        objective = self.settings.objective
        if objective.teacher_weights and objective.teacher.template is not None:
            metrics["teacher/annotations_missing"] = float(sum(prompt.teacher_prompt is None for prompt in prompts))
        return Step(self, scored, prompts, lengths, metrics)


class Step:
    plan: StepPlan  # with a KL penalty in the reward, only after `plan_with_kl`

    def __init__(
        self, run: Steps, rows: ScoredRows | GrpoRows, prompts: Sequence[Prompt], lengths: Ints, metrics: dict[str, Any]
    ) -> None:
        self._run, self._rows, self._prompts, self._scaling = run, rows, prompts, run.settings.objective.scaling
        self.lengths, self.metrics = lengths, metrics
        self.is_oracle = rows.groups.is_oracle
        self.rollouts = np.flatnonzero(~self.is_oracle)  # kept or dropped
        self.awaits_kl = run.has_kl_in_reward
        if not self.awaits_kl:
            self._make_plan(0.0)

        # The rows that get log-prob passes. verl's stages need some rollouts, even where none will train.
        drops_early = not self.awaits_kl and trains_rollouts(rows.config)
        self.passed = self.plan.keep if drops_early else np.flatnonzero(rows.usable | ~self.is_oracle)
        self.passed_rollouts = self.passed[~self.is_oracle[self.passed]]
        self.passed_oracles = self.passed[self.is_oracle[self.passed]]

    def plan_with_kl(self, kl: Tensor, mask: Tensor, coefficient: float) -> None:
        """Take the penalty off each reward, the oracles' too. The tensors hold the tokens of the passed rows."""
        penalties = np.zeros(len(self.lengths))
        penalties[self.passed] = coefficient * token_sum(kl, mask)
        self._make_plan(penalties)

    def updates(self) -> list[Ints]:
        """The kept rows of each update, in the order of the data."""
        keep = self.plan.keep
        update_of_row = self._rows.groups.of_row[keep] // self._run.prompts_per_update
        return [keep[update_of_row == number] for number in np.unique(update_of_row)]

    def notes(self) -> list[RowNote]:
        """What the workers need to know of each row. Rollouts are numbered within their group, from 1."""
        groups, notes, seen = self._rows.groups, [], Counter[int]()
        for number, is_oracle in zip(groups.of_row.tolist(), self.is_oracle.tolist(), strict=True):
            seen[number] += not is_oracle
            name = f"{groups.ids[number]}, {'the oracle' if is_oracle else f'rollout {seen[number]}'}"
            notes.append(RowNote(name, is_oracle, self._prompts[number].teacher_prompt))
        return notes

    def log_group(self, log: GroupLog, step: int, read_responses: Callable[[Ints], list[str]]) -> None:
        log.add(step, self._prompts, self._rows.groups, self._rows.scores, self.plan, read_responses)

    def _make_plan(self, penalties: Floats | float) -> None:
        self.plan = self._rows.plan(penalties)
        if self._scaling.per_task:
            tasks = [self._prompts[number].task for number in self._rows.groups.of_row[self.plan.keep]]
            advantages, metrics = scale_per_task(self.plan.advantages, tasks, self._scaling.floor)
            self.plan = replace(self.plan, advantages=advantages, metrics=self.plan.metrics | metrics)
        self.metrics.update(self.plan.metrics)
