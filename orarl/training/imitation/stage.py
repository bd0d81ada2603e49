"""Everything that trains between a run's first validation and its first rollouts.

Three things can happen here, and all make their updates in the same way: the warm-up on demonstrations, steps of SFT in
place of the host's first steps, and the imitation of `+orarl=auto`, which is kept only if it helps. A stage of
distillation follows them within the host's own steps, and is begun and ended from here too.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from orarl.config import PREFIX
from orarl.errors import OraRLError
from orarl.oracles.oracle import refuse_mostly_bad
from orarl.training.console import Console
from orarl.training.demonstration_stream import EncodedDemonstration
from orarl.training.distillation import OF_IMITATION_S_RATE, Distillation
from orarl.training.imitation.checkpoints import Checkpoints
from orarl.training.imitation.host import Host
from orarl.training.imitation.oracle_rows import read_oracles
from orarl.training.imitation.schedule import default_rate, shape_rate
from orarl.training.imitation.trial import Trial
from orarl.training.imitation.worker import StageWorker
from orarl.training.instructions import Instructions
from orarl.training.prompt_builder import PromptBuilder
from orarl.training.run import Pace, TrainingRun
from orarl.training.run_record import SUFFIX

logger = logging.getLogger(__name__)

_UNLIKE_SHARDS = "the actor and the KL reference are sharded differently. Give both the same FSDP settings"


class FirstStage:
    def __init__(self, run: TrainingRun, builder: PromptBuilder, host: Host) -> None:
        self._run, self._builder, self._host = run, builder, host
        self.checkpoints = Checkpoints(run, host)
        self.console = Console(run, host.facts)
        self._is_resumed = False

    def resume_step(self, actor: Path) -> None:
        """Call this once the host has loaded one of its own checkpoints, which has this folder for the actor."""
        self.checkpoints.resume_step(actor)
        self._is_resumed = True

    @property
    def is_pending(self) -> bool:
        settings = self._run.settings
        warms_up = settings.objective.offline.warmup_steps and not self._is_resumed
        return bool(warms_up or ((self._tries or settings.imitation.share) and not self.checkpoints.record.is_finished))

    @property
    def _tries(self) -> bool:
        settings = self._run.settings.imitation
        return settings.enable and self._run.uses_oracles and not settings.share

    def find_last_step_kept(self, may_resume: bool) -> int:
        """Return the last step of the logs that this run does not repeat, which is -1 for a new run."""
        if self._is_resumed:
            return self._host.step
        return 0 if may_resume and self._tries and self.checkpoints.has_stage else -1

    def run(self, may_resume: bool) -> bool:
        """Run what is left of the stage, and return whether the host has any step to take afterwards.

        `may_resume` says whether the host would resume from a checkpoint that it finds in its folder.
        """
        run, settings = self._run, self._run.settings.imitation
        is_resumed = self._is_resumed or (may_resume and self._tries and self.checkpoints.resume_stage())
        if (record := self._host.facts.record).log is not None:
            record.save(Path(record.log).with_suffix(SUFFIX))
        self.console.begin(list(self._builder.checked.values()))
        run.clock.start()
        if not is_resumed:
            self._warm_up()
        if settings.share and not self.checkpoints.record.is_finished:
            self._take_steps()
        elif self._tries and not self.checkpoints.record.is_finished:
            self._try_imitation()
        self.checkpoints.record.is_finished = settings.share < 1
        if run.settings.objective.opd.first:
            self._begin_distillation()
        run.clock.begin_steps()
        return settings.share < 1

    def end_step(self, metrics: Mapping[str, Any], pace: Pace) -> Pace:
        """Call this after each step's update, with its metrics. Return the host's settings as they must now be."""
        self._observe_distillation(metrics)
        return self._run.clock.end_step(self._host.step, pace)

    def _observe_distillation(self, metrics: Mapping[str, Any]) -> None:
        state, host = self.checkpoints.record.distillation, self._host
        if state is None or state.is_over or not self._run.settings.objective.opd.first:
            return
        kl = -float(np.mean(metrics["opd/advantage_mean"])) if "opd/advantage_mean" in metrics else None
        state.observe(kl, host.facts.prompts, self._progress)
        if state.is_over:
            self._run.memory.announce(state.describe(), logging.INFO)
            self.checkpoints.begin_rl(is_kept=True)
        self._follow_distillation(state)

    @property
    def _progress(self) -> float:
        return max(self._host.step / self._host.facts.steps, self._run.clock.used)

    def _begin_distillation(self) -> None:
        record = self.checkpoints.record
        if not self._host.call(StageWorker.can_replace_reference):
            raise OraRLError(f"{PREFIX}.opd.first cannot work, because {_UNLIKE_SHARDS}.")
        record.distillation = record.distillation or Distillation(began_at=self._progress)
        self._follow_distillation(record.distillation)

    def _follow_distillation(self, state: Distillation) -> None:
        objective, facts = self._run.settings.objective, self._host.facts
        rate = objective.opd.lr or OF_IMITATION_S_RATE * default_rate(facts.model_config, facts.uses_lora)
        self._run.memory.distillation_rate = None if state.is_over else rate * state.rate_factor
        if state.is_over and objective.teacher_weights.keys() == {"opd.weight"}:
            self._host.call(StageWorker.free_teacher)

    def _update(
        self,
        rows: Sequence[EncodedDemonstration],
        number: int,
        rate: float | None,
        step: int = 0,
        are_oracles: bool = True,
    ) -> dict[str, float]:
        objective = self._run.settings.objective
        if are_oracles:  # The teacher's likeliest tokens belong to the demonstrations.
            objective = replace(objective, offline=replace(objective.offline, preferred_weight=0.0))
        instructions = Instructions(step, objective, [], 1, list(rows), self._run.nonfinite_folder, rate)
        return self._host.call(StageWorker.update, instructions, number)

    def _warm_up(self) -> None:
        """Train on the demonstrations at the full rate, because the host's schedule is for RL and may start at 0."""
        steps, unlogged = self._run.settings.objective.offline.warmup_steps, self._run.unlogged
        for number in range(steps):
            rows = self._run.demonstrations.for_warm_up(number)
            metrics = self._update(rows, number, self._host.facts.rate, are_oracles=False)
            figures = " ".join(f"{name}={value:.4g}" for name, value in metrics.items() if name.startswith("offline/"))
            logger.info("orarl: warm-up step %d of %d: %s", number + 1, steps, figures or "skipped")
            if "offline/nll" in metrics:
                unlogged.setdefault("offline/warmup_nll_first", metrics["offline/nll"])
                unlogged["offline/warmup_nll_last"] = metrics["offline/nll"]

    def _try_imitation(self) -> None:
        host = self._host
        obstacle = host.facts.obstacle or ("" if host.call(StageWorker.can_replace_reference) else _UNLIKE_SHARDS)
        if reason := obstacle or Trial(self._run, self._builder, host, self.checkpoints, self._update).run():
            self._run.memory.announce(f"The run begins with RL and imitates nothing, because {reason}.")
        self._run.unlogged["timing_s/imitation"] = self._run.clock.seconds

    def _take_steps(self) -> None:
        """Take the host's first steps as SFT, on its prompts, and log, validate and save as it would."""
        host, clock, settings = self._host, self._run.clock, self._run.settings.imitation
        facts, is_all = host.facts, settings.share == 1
        if not (is_all or host.call(StageWorker.can_replace_reference)):
            raise OraRLError(f"{PREFIX}.imitation.share cannot work, because {_UNLIKE_SHARDS}.")
        steps = settings.count_steps(facts.steps)
        is_last = host.step >= steps
        while not is_last:
            started = clock.seconds
            progress = max(host.step / steps, clock.used / settings.share)
            rate = (settings.lr or facts.rate) * shape_rate(host.step, min(progress, 0.99))
            metrics = self._take_step(None if is_all and settings.lr is None else rate)
            metrics |= self._run.take_unlogged() | {"timing_s/step": clock.seconds - started}
            is_last = host.step >= steps or clock.used >= settings.share
            if is_last and not is_all:
                self.checkpoints.begin_rl(is_kept=True)
            if _is_due(host.step, facts.saves_every, is_last and is_all):
                host.save_step()
            ends_the_run = is_last and is_all and self._run.settings.time.validations
            if clock.is_validation_due() or ends_the_run or _is_due(host.step, facts.validates_every, is_last):
                with clock.paused():
                    metrics |= host.validate(is_step=True)
            host.log(metrics)

    def _take_step(self, rate: float | None) -> dict[str, float]:
        """Imitate the oracles of one step's prompts. Without a `rate`, follow the host's schedule."""
        host, size = self._host, self._run.prompts_per_update
        oracles = read_oracles(host, self._builder, self._run.ledger, host.read_next_step())
        host.step += 1
        if host.step == 1:
            refuse_mostly_bad([prompt.oracle for prompt in oracles.prompts])
        updates = []
        for number in range(math.ceil(len(oracles.rows) / size)):
            if rows := [row for row in oracles.rows[number * size : (number + 1) * size] if row is not None]:
                updates.append(self._update(rows, number, rate, host.step))
        if not updates:
            logger.warning("orarl: step %d has no usable oracle, so it makes no update.", host.step)
        if rate is None:
            host.call(StageWorker.advance_schedule)
        metrics = oracles.metrics | {"training/global_step": host.step, "imitation/rows": len(oracles.usable)}
        for name in {name for update in updates for name in update} - {"offline/loss"}:
            values = [update[name] for update in updates if name in update]
            metrics[name.replace("offline/", "imitation/")] = sum(values) / len(values)
        return metrics


def _is_due(step: int, every: int, is_last: bool) -> bool:
    return every > 0 and (is_last or step % every == 0)
