"""The rows of one training step, by number, and which of them each stage takes. Both trainers follow it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from omegaconf import DictConfig
from torch import Tensor
from verl.trainer.ppo.core_algos import kl_penalty

from orarl.algorithm.groups import Floats, Ints
from orarl.algorithm.plan import StepPlan
from orarl.algorithm.scaling import scale_per_task
from orarl.config import trains_rollouts
from orarl.config.objective import ScalingSettings
from orarl.integrations.dataproto import token_sum
from orarl.integrations.group_log import GroupLog
from orarl.integrations.planner import Prompt, ScoredRows
from orarl.integrations.verl_plugin.grpo import GrpoRows
from orarl.integrations.verl_plugin.order import RowNote

KL_FIELDS = ("old_log_probs", "ref_log_prob", "response_mask")


class Step:
    plan: StepPlan  # under `use_kl_in_reward`, only after `plan_with_kl`

    def __init__(
        self,
        rows: ScoredRows | GrpoRows,
        prompts: Sequence[Prompt],
        lengths: Ints,
        config: DictConfig,
        scaling: ScalingSettings,
        metrics: dict[str, Any],
    ) -> None:
        """`lengths` count each row's prompt and response tokens; `metrics` are the step's, which verl will log."""
        self._rows, self._prompts, self._config, self._scaling = rows, prompts, config, scaling
        self.lengths, self.metrics = lengths, metrics
        self.is_oracle = rows.groups.is_oracle
        self.rollouts = np.flatnonzero(~self.is_oracle)  # kept or dropped
        self.awaits_kl = bool(config.algorithm.use_kl_in_reward)
        if not self.awaits_kl:
            self._make_plan(0.0)

        # The rows that get log-prob passes. verl's stages need some rollouts, even where none will train.
        drops_early = not self.awaits_kl and trains_rollouts(rows.config)
        self.passed = self.plan.keep if drops_early else np.flatnonzero(rows.usable | ~self.is_oracle)
        self.passed_rollouts = self.passed[~self.is_oracle[self.passed]]
        self.passed_oracles = self.passed[self.is_oracle[self.passed]]

    def plan_with_kl(self, passed: Mapping[str, Tensor], coefficient: float) -> None:
        """Take verl's KL penalty off each reward, the oracles' too. `passed` holds `KL_FIELDS` of the passed rows."""
        old, reference, mask = (passed[name] for name in KL_FIELDS)
        penalties = np.zeros(len(self.lengths))
        kl = kl_penalty(old, reference, self._config.algorithm.kl_penalty)
        penalties[self.passed] = coefficient * token_sum(kl, mask)
        self._make_plan(penalties)

    def updates(self) -> list[Ints]:
        """The kept rows of each `ppo_mini_batch_size` prompts, in the order of the data."""
        keep = self.plan.keep
        update_of_row = self._rows.groups.of_row[keep] // self._config.actor_rollout_ref.actor.ppo_mini_batch_size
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
