"""One step on the driver: from scored rows to the rows that train, their advantages and the workers' instructions.

Rows are known by their number in `ScoredRows`. A host's adapter moves the rows that these numbers name.
"""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orarl.algorithm.diagnostics import describe_groups
from orarl.algorithm.groups import Flags, Floats, Groups, Ints
from orarl.algorithm.plan import PlainGroups, StepPlan, describe_advantages, plan_groups, to_unit_range
from orarl.algorithm.scaling import scale_per_task
from orarl.models.passes.packing import TokenRow
from orarl.oracles.oracle import SCORE_TOLERANCE
from orarl.teachers.served import ServedTeachers
from orarl.training.instructions import Instructions
from orarl.training.placement import Placement
from orarl.training.post_selection import token_sum
from orarl.training.rows import PADDING, RowKind, RowNote, ScoredRows
from orarl.training.run import TrainingRun


class Step:
    plan: StepPlan  # with a KL penalty in the reward, this exists only after `plan_with_kl`

    def __init__(self, run: TrainingRun, number: int, rows: ScoredRows, metrics: dict[str, Any]) -> None:
        """Screen the rows and plan them. A run's first step has the `number` 1. The host will log `metrics`."""
        self._run, self._number, self._prompts = run, number, rows.prompts
        self.objective, self._rate = run.objective, run.memory.distillation_rate
        self._uses_oracles = run.uses_oracles and self._rate is None
        self.lengths, self.metrics = rows.lengths, metrics
        is_oracle = np.array([kind is RowKind.ORACLE for kind in rows.kinds])
        self.rollouts, self.oracles = np.flatnonzero(~is_oracle), np.flatnonzero(is_oracle)

        names = [f"prompt {place} of the step: {prompt.oracle.sample}" for place, prompt in enumerate(rows.prompts, 1)]
        self._groups = Groups(list(names), rows.prompt_of_row, is_oracle)
        self._scores = self._groups.finite_column("rewards", rows.scores)
        lowest, highest = np.array([prompt.reward_range for prompt in rows.prompts], float)[rows.prompt_of_row].T
        is_success = ~is_oracle & (self._scores >= highest - SCORE_TOLERANCE)
        has_range = np.isfinite(lowest)
        lowest, highest = np.where(has_range, [lowest, highest], self._groups.span(self._scores))
        self._is_usable = np.ones(len(is_oracle), bool)
        arrived = self._groups.policy.sizes
        metrics.update(run.lost.record(rows.prompts, arrived, arrived.tolist() if rows.asked is None else rows.asked))
        metrics["orarl/rollouts_per_prompt"] = len(self.rollouts) / len(rows.prompts)
        if self._uses_oracles:
            self._screen(rows, is_success, highest - lowest)
            lowest -= run.max_penalty * has_range
        if not run.settings.has_reward_range:  # A range that is only assumed must not enlarge a group's advantages.
            lowest = np.minimum(lowest, -self._groups.max(-self._scores)[rows.prompt_of_row])
            highest = np.maximum(highest, self._groups.max(self._scores)[rows.prompt_of_row])
        # The plan's rewards are normalised here, once. Each group may have its own range.
        self._rewards = to_unit_range(self._scores, lowest, highest)
        self._range_widths = highest - lowest

        if self.objective.teacher_weights and self.objective.teacher.template is not None:
            metrics["teacher/annotations_missing"] = float(sum(p.teacher_prompt is None for p in rows.prompts))
        metrics.update(run.take_unlogged())

        self.awaits_kl = run.has_kl_in_reward
        if not self.awaits_kl:
            self._make_plan(np.zeros(len(is_oracle)))
        # `passed` are the rows that get the old and the reference pass. They cannot be only the kept ones where the
        # plan needs those passes.
        if self.awaits_kl:
            self.passed = np.flatnonzero(self._is_usable | ~is_oracle)
        else:
            self.passed = self.plan.keep
        self.passed_rollouts = self.passed[~is_oracle[self.passed]]
        self.passed_oracles = self.passed[is_oracle[self.passed]]

    def plan_with_kl(self, kl: Tensor, mask: Tensor, coefficient: float) -> None:
        """Take the KL penalty off each score, the oracles' too, and plan. The tensors hold the passed rows' tokens."""
        penalties = np.zeros(len(self.lengths))
        penalties[self.passed] = coefficient * token_sum(kl, mask)
        self._make_plan(self._groups.finite_column("rewards after the KL penalty", penalties))

    def adopt(self, advantages: Floats) -> None:
        """Record each row's advantage under the host's own estimator, in a step that keeps every row."""
        self.plan = replace(self.plan, advantages=advantages, advantages_before_selection=advantages)

    @property
    def advantages(self) -> Floats:
        """The advantage that each row trains with, which is 0 for a dropped row."""
        advantages = np.zeros(len(self.lengths))
        advantages[self.plan.keep] = self.plan.advantages
        return advantages

    @property
    def rollout_advantages(self) -> Floats:
        """Each rollout's advantage before the selection. The host's own metrics describe these."""
        return self.plan.advantages_before_selection[self.rollouts]

    def updates(self) -> list[Ints]:
        """Return the kept rows of each update, in the order of the data. Prompts that came back add no update."""
        keep, new_prompts = self.plan.keep, sum(not prompt.has_returned for prompt in self._prompts)
        update_of_row = self._groups.of_row[keep] % new_prompts // self._run.prompts_per_update
        return [keep[update_of_row == number] for number in np.unique(update_of_row)]

    def log_plan(self, read_responses: Callable[[Ints], list[str]]) -> None:
        """Add a group to the group log."""
        if self._run.group_log is not None:
            self._run.group_log.add(self._number, self._prompts, self._groups, self._scores, self.plan, read_responses)

    def weigh_prompts_alike(self, metrics: dict[str, Any]) -> None:
        """Make the host's mean scores those that GRPO would log, in which every new prompt has as many rollouts."""
        if not self._is_adaptive:
            return
        rollouts, scores = self._groups.policy, self._scores[self.rollouts]
        counts = np.array([not prompt.has_returned for prompt in self._prompts]) & (rollouts.sizes > 0)
        shift = float((rollouts.sum(scores)[counts] / rollouts.sizes[counts]).mean() - scores.mean())
        for name in metrics.keys() & {"critic/score/mean", "critic/rewards/mean"}:
            metrics[name] += shift

    @property
    def _is_adaptive(self) -> bool:
        return self._uses_oracles and self._run.settings.sampling.adaptive

    @property
    def _has_the_paper_s_scale(self) -> bool:
        method, scaling = self._run.settings.method, self.objective.scaling
        return method.advantages == "orarl" and not (method.oracle_boost or scaling.per_task)

    def instruct(self, placement: Placement, read_rows: Callable[[Ints], list[TokenRow]] | None = None) -> Instructions:
        """Return what the workers need to know to train on the rows of `updates`, placed on the ranks in this way.

        A run with teachers at servers needs `read_rows`, which fetches these rows' tokens from the host.
        """
        note_of_row = self._write_notes()
        if self._run.served is not None and read_rows is not None and self.objective.opd.weight:
            self._ask_servers(self._run.served, note_of_row, read_rows)
        notes = [
            PADDING if is_padding else note_of_row[row]
            for row, is_padding in zip(placement.rows, placement.is_padding, strict=True)
        ]
        demonstrations, metrics = self._run.demonstrations.for_step(self._number)
        self.metrics.update(metrics | placement.metrics | {"orarl/padding_rows": float(placement.is_padding.sum())})
        self.metrics.update({} if self._rate is None else {"opd/lr": self._rate})
        updates, folder = len(self.updates()), self._run.nonfinite_folder
        return Instructions(self._number, self.objective, notes, updates, demonstrations, folder, self._rate)

    def _write_notes(self) -> list[RowNote]:
        notes, rollouts_seen = [], Counter[int]()
        for group, is_oracle in zip(self._groups.of_row.tolist(), self._groups.is_oracle, strict=True):
            name, teacher_prompt = self._groups.ids[group], self._prompts[group].teacher_prompt
            if is_oracle:
                notes.append(RowNote(f"{name}, the oracle", RowKind.ORACLE, teacher_prompt))
            else:
                rollouts_seen[group] += 1
                notes.append(RowNote(f"{name}, rollout {rollouts_seen[group]}", RowKind.SAMPLED, teacher_prompt))
        return notes

    def _ask_servers(
        self, served: ServedTeachers, notes: list[RowNote], read_rows: Callable[[Ints], list[TokenRow]]
    ) -> None:
        """Add their teacher's log-probs to the notes of the kept rollouts that have a teacher at a server."""
        start, tasks = time.perf_counter(), [self._prompts[group].task for group in self._groups.of_row]
        numbers = [row for row in np.intersect1d(self.plan.keep, self.rollouts) if served.find(tasks[row])]
        if numbers:
            rows = []
            for number, row in zip(numbers, read_rows(np.array(numbers)), strict=True):
                notes[number] = notes[number].translated(row, served.translator_of(tasks[number]))
                rows.append(notes[number].as_the_teacher_reads(row))
            answers = served.read(rows, [tasks[n] for n in numbers], [notes[n].name for n in numbers])
            for number, log_probs in zip(numbers, answers, strict=True):
                notes[number] = replace(notes[number], served=log_probs)
        self.metrics["teacher/server_seconds"] = time.perf_counter() - start

    def _screen(self, rows: ScoredRows, is_success: Flags, widths: Floats) -> None:
        """Judge the oracles, and let the run remember what this step shows of them."""
        run, groups = self._run, self._groups
        prompts = run.memory.watch(rows, groups)
        screened = run.screen.find_usable_rows(prompts, groups, self._scores, widths, is_success, self._number == 1)
        self._prompts, self._is_usable = screened.prompts, screened.is_usable
        self.metrics.update(
            screened.metrics | run.memory.remember(self._prompts, groups, is_success, rows.read_responses)
        )
        if self._is_adaptive:
            rollouts = self.rollouts
            run.memory.visits.observe(self._prompts, groups.policy, self._scores[rollouts], is_success[rollouts])
            self.metrics["orarl/prompts_returned"] = float(sum(prompt.has_returned for prompt in prompts))

    def _make_plan(self, penalties: Floats) -> None:
        """Plan the usable rows. The others are dropped, and have an advantage of 0 before the selection."""
        usable, method = np.flatnonzero(self._is_usable), self._run.settings.method
        groups = Groups.from_rows(self._groups.of_row[usable], self._groups.is_oracle[usable])
        is_withheld = np.array([prompt.is_withheld for prompt in self._prompts])
        is_plain = is_withheld & ~self._groups.take(usable).has_oracle  # These groups train as in GRPO.
        if groups.has_oracle.any() and self._has_the_paper_s_scale:  # GRPO's advantages would outweigh the oracles.
            is_plain[:] = False
        if self._uses_oracles:
            penalised, plain = self._rewards - penalties / self._range_widths, None
            if self.objective.teacher_weights:  # A teacher has something to say of every row.
                method = replace(method, drop_weightless=False)
            if is_plain.any():
                plain = PlainGroups(is_plain[np.array(groups.ids)], self._grpo_advantages(penalties)[usable])
            plan = plan_groups(groups, penalised[usable], self._rewards[usable], method, plain)
            self.metrics["groups/oracle_boost"] = float(method.oracle_boost)
        else:
            advantages = self._grpo_advantages(penalties)
            plan = StepPlan(np.arange(len(advantages)), advantages, advantages, {})
        self.metrics.update(plan.metrics | describe_groups(groups, self._rewards[usable], plan))

        before_selection = np.zeros(len(penalties))
        before_selection[usable] = plan.advantages_before_selection
        self.plan = replace(plan, keep=usable[plan.keep], advantages_before_selection=before_selection)
        if self.objective.scaling.per_task:
            self._scale_per_task(~is_plain[self._groups.of_row[self.plan.keep]])

    def _scale_per_task(self, is_scaled: Flags) -> None:
        """Standardise the advantages of these kept rows within each task."""
        if not is_scaled.any():
            return
        advantages, floor = self.plan.advantages.copy(), self.objective.scaling.floor
        tasks = [self._prompts[group].task for group in self._groups.of_row[self.plan.keep[is_scaled]]]
        advantages[is_scaled], metrics = scale_per_task(advantages[is_scaled], tasks, floor)
        self.plan = replace(self.plan, advantages=advantages)
        self.metrics.update(metrics)
        if self._uses_oracles:
            self.metrics.update(describe_advantages(self._groups.is_oracle[self.plan.keep], advantages))

    def _grpo_advantages(self, penalties: Floats) -> Floats:
        """Return the advantage that the host's own estimator gives each usable rollout, and 0 for other rows.

        A group's only rollout has no baseline, so its advantage is its score, as in verl. EasyR1 would refuse it.
        Under adaptive sampling, such a rollout only checks a solved prompt, and has no advantage.
        """
        is_rollout = self._is_usable & ~self._groups.is_oracle
        advantages = np.where(is_rollout, self._scores - penalties, 0.0)
        if self._is_adaptive:
            advantages[self._groups.sum(is_rollout)[self._groups.of_row] == 1] = 0
        rows = np.flatnonzero(is_rollout & (self._groups.sum(is_rollout) > 1)[self._groups.of_row])
        if len(rows):
            column = torch.tensor(advantages[rows]).float()[:, None]
            advantages[rows] = self._run.grpo(column, torch.ones_like(column), self._groups.of_row[rows])[0][:, 0]
        return advantages
