"""The stages that our subclasses of verl's two trainers share. The subclasses themselves only move rows."""

import contextlib
import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import ray
from omegaconf import DictConfig, OmegaConf
from torch import Tensor
from tqdm import tqdm
from verl.trainer.ppo.core_algos import compute_grpo_outcome_advantage, kl_penalty
from verl.utils import seqlen_balancing, tracking
from verl.utils.checkpoint.checkpoint_manager import find_latest_ckpt_path
from verl.utils.logger import LocalLogger

from orarl.algorithm.groups import Floats, Ints
from orarl.integrations.patching import Patch
from orarl.integrations.verl_plugin import switch
from orarl.integrations.verl_plugin.startup.overrides import adjust_config, adjust_for_objective, overridden
from orarl.integrations.verl_plugin.startup.preflight import check_config
from orarl.integrations.verl_plugin.startup.requirements import split_of_role
from orarl.integrations.verl_plugin.startup.reward_manager import max_length_penalty
from orarl.integrations.verl_plugin.startup.run_setup import Setup
from orarl.integrations.verl_plugin.trainer import patches
from orarl.integrations.verl_plugin.trainer.file_log import ContinuedFileLogger, make_record, place_file_log
from orarl.integrations.verl_plugin.trainer.stage_host import VerlHost
from orarl.integrations.verl_plugin.worker.ray_worker import OraRLWorker
from orarl.integrations.verl_plugin.worker.token_rows import OWN_METRICS, SKIPPED_PASS, WHOLE_NAME, SkippedPass
from orarl.models.passes.packing import TokenRow, mark_if_alone
from orarl.teachers.compatibility import log_findings
from orarl.training.group_log import GroupLog, rewind_logs
from orarl.training.imitation.host import RunFacts
from orarl.training.imitation.stage import FirstStage
from orarl.training.instructions import INSTRUCTIONS
from orarl.training.placement import Dealer, Placement, Split
from orarl.training.post_selection import token_sum
from orarl.training.prompt_builder import SAMPLES_CHECKED
from orarl.training.rows import ScoredRows
from orarl.training.run import Pace, TrainingRun
from orarl.training.self_check import Sampled, SamplerCheck, choose_rows
from orarl.training.step import Step, Update, after_passes, before_passes

logger = logging.getLogger(__name__)

Metrics = dict[str, Any]
WorkerOptions = dict[str, Any]  # for one call to the workers

KL_FIELDS = ("old_log_probs", "ref_log_prob", "response_mask")


class OraRLStages:
    # Both of verl's trainers have these attributes.
    config: DictConfig
    tokenizer: Any
    train_dataset: Any
    role_worker_mapping: dict[Any, Any]
    actor_rollout_wg: Any
    ref_policy_wg: Any
    ref_in_actor: bool
    global_steps: int
    total_training_steps: int
    kl_ctrl_in_reward: Any

    _step: Step
    _update: Update
    _kl: Floats | None = None  # the passed rows' penalties, from the reference pass
    _host_class: type[VerlHost]

    def _configure(self, config: DictConfig) -> None:
        self._settings = check_config(config)  # again, for launchers that do not call verl's validate_config
        self._announced: set[str] = set()
        self._rollouts_per_prompt, self._balances = config.actor_rollout_ref.rollout.n, config.trainer.balance_batch
        self._log = place_file_log(config.trainer, self._settings.console.brief)
        self._record = make_record(config, self._settings, self._log)
        if self._log is not None:
            patches.FILE_LOG.set(tracking, FileLogger=partial(ContinuedFileLogger, self._log))
        for change in (*adjust_config(config), *adjust_for_objective(config, self._settings)):
            self._announce(f"using {change}")

    def _check_data(self) -> None:
        """Check the teacher, the demonstrations and the first oracles, before any weights load."""
        config, setup = self.config, Setup(self.config, self._settings)
        for change in setup.changes:
            self._announce(f"using {change}")
        log_findings([each for each in setup.findings if each[1] != setup.fast_paths])  # The console shows those.
        grpo = partial(compute_grpo_outcome_advantage, norm_adv_by_std_in_grpo=config.algorithm.norm_adv_by_std_in_grpo)
        self._run = TrainingRun(
            settings=self._settings,
            demonstrations=setup.demonstrations,
            prompts_per_update=config.actor_rollout_ref.actor.ppo_mini_batch_size,
            folder=config.trainer.default_local_dir,
            memory=setup.builder.memory,
            served=setup.builder.served,
            grpo=grpo,
            uses_oracles=switch.uses_oracles(config),
            has_kl_in_reward=bool(config.algorithm.use_kl_in_reward),
            max_penalty=max_length_penalty(config),
            group_log=GroupLog(self._log) if self._log else None,
        )
        self._is_adaptive = self._run.uses_oracles and self._settings.sampling.adaptive
        # Without oracles the advantages are those of verl's own estimator, unless they are to be scaled.
        self._plans_advantages = self._run.uses_oracles or self._settings.objective.scaling.per_task
        self._model_config = setup.model.hf_config
        self._fast_paths = setup.fast_paths
        self._speed, self._has_checked_a_group = setup.speed, False
        self._self_check_metrics: Metrics = {}
        self._builder = setup.builder
        self._builder.check(self.train_dataset)
        imitation = self._settings.imitation
        if (self._run.uses_oracles or imitation.share) and not config.trainer.val_only:
            count = min(config.data.train_batch_size, SAMPLES_CHECKED)
            prompts = self._builder.score_first_oracles(self.train_dataset, count)
            self._builder.check_oracles(prompts, "the first step's")
        if 0 < imitation.share < 1:  # RL then has the whole schedule of the learning rate.
            steps = self._count_steps()
            config.actor_rollout_ref.actor.optim.total_training_steps = steps - imitation.count_steps(steps)

    def _use_our_worker(self) -> None:
        for role in self.role_worker_mapping:
            if "actor" in str(role):
                self.role_worker_mapping[role] = ray.remote(OraRLWorker)

    def _load_checkpoint(self) -> None:
        super()._load_checkpoint()  # type: ignore[misc]  # verl's trainer is the subclass's next base
        self._host = self._host_class(self, self._describe_host())
        self._stage = FirstStage(self._run, self._builder, self._host)
        if self.global_steps:
            self._stage.resume_step(self._resumed_folder() / "actor")
        if self._log is not None and not self.config.trainer.val_only:
            rewind_logs(self._log, self._stage.find_last_step_kept(self.config.trainer.resume_mode == "auto"))

    def _describe_host(self) -> RunFacts:
        data, roles, trainer = self.config.data, self.config.actor_rollout_ref, self.config.trainer
        is_fsdp = roles.actor.strategy in switch.FSDP_ENGINES
        return RunFacts(
            steps=self._count_steps(),
            prompts=data.train_batch_size,
            rollouts=self._rollouts_per_prompt,
            rate=roles.actor.optim.lr,
            seed=data.seed or 0,
            validates_every=trainer.test_freq,
            saves_every=trainer.save_freq,
            folder=Path(trainer.default_local_dir).absolute(),
            model_config=self._model_config,
            uses_lora=self.ref_in_actor,
            ranks=self._actor.ranks,
            record=self._record,
            fast_paths=self._fast_paths,
            obstacle="" if is_fsdp else f"the first stage needs FSDP, and the actor's engine is {roles.actor.strategy}",
        )

    def _count_steps(self) -> int:
        steps_in_an_epoch = len(self.train_dataset) // self.config.data.train_batch_size
        return int(min(self.total_training_steps, steps_in_an_epoch * self.config.trainer.total_epochs))

    @contextlib.contextmanager
    def _telling_the_user(self, patch: Patch, trainer_module: Any) -> Iterator[None]:
        """Run verl's `fit` in this block. The `patch` quiets the module that defines it."""
        if self.config.trainer.val_only:
            yield
            return
        with contextlib.ExitStack() as quiet:
            if self._settings.console.brief:
                quiet.enter_context(patches.BRIEF_CONSOLE.during(LocalLogger, log=self._show_step))
                quiet.enter_context(patch.during(trainer_module, tqdm=partial(tqdm, disable=True), pprint=logger.debug))
            yield
        self._stage.console.end()

    def _show_step(self, data: Metrics, step: int) -> None:
        self._stage.console.show_step(data, step)

    def _run_first_stage(self) -> bool:
        """Return whether verl has any step to take afterwards."""
        return self._stage.run(may_resume=self.config.trainer.resume_mode == "auto")

    def _validate(self, *args: Any, **kwargs: Any) -> Any:
        with self._run.clock.paused():
            return super()._validate(*args, **kwargs)  # type: ignore[misc]  # verl's trainer is the next base

    def _end_step(self, metrics: Metrics) -> None:
        """Call this after a step's update, with its metrics."""
        pace = self._stage.end_step(metrics, Pace(self.total_training_steps, self.config.trainer.test_freq))
        self.total_training_steps, self.config.trainer.test_freq = pace

    def _resumed_folder(self) -> Path:
        trainer = self.config.trainer
        is_given = trainer.resume_mode == "resume_path"
        folder = trainer.resume_from_path if is_given else find_latest_ckpt_path(trainer.default_local_dir)
        return Path(folder).absolute()

    def _save_checkpoint(self) -> None:
        folder = Path(self.config.trainer.default_local_dir, f"global_step_{self.global_steps}")
        with self._stage.checkpoints.saving_step(folder.absolute() / "actor"):
            super()._save_checkpoint()  # type: ignore[misc]  # verl's trainer is the subclass's next base

    def _before_passes(self, rows: ScoredRows, metrics: Metrics) -> None:
        if not self._has_checked_a_group:
            longest_group = np.flatnonzero(rows.prompt_of_row == rows.prompt_of_row[rows.prompt_lengths.argmax()])
            self.check_fast_paths(map(self._read_token_row, longest_group.tolist()))
            metrics.update(self._self_check_metrics)
            self._has_checked_a_group = True
        if self._sampler_check is not None:
            metrics.update(self._sampler_check.check(rows))
        self._step = before_passes(self._run, self.global_steps, rows, metrics)

    def _after_passes(self, estimated: Mapping[str, Tensor] | None = None) -> None:
        """`estimated` has the tokens' `advantages` and their `response_mask`, if verl's own estimator has run."""
        advantages = None
        if estimated is not None:
            mask = estimated["response_mask"]
            advantages = token_sum(estimated["advantages"], mask) / mask.sum(1).clamp(min=1).numpy()
        self._update = after_passes(self._run, self._step, self._dealer(self._actor), self._kl, advantages)

    def check_fast_paths(self, group: Iterable[TokenRow]) -> None:
        """Call this before a stage's first pass, so that a faulty path has given no result."""
        if not (self._speed.self_check and self._speed.paths):
            return
        start, metrics = time.perf_counter(), self._self_check_metrics
        rows = [mark_if_alone(row, self._model_config) for row in group]
        verdicts = self.actor_rollout_wg.check_fast_paths(choose_rows(rows))[0]
        self._speed = verdicts[0].speed
        for verdict in verdicts:
            verdict.log()
            metrics["speed/self_check_error"] = max(metrics.get("speed/self_check_error", 0.0), verdict.error)
        metrics["speed/self_check_seconds"] = time.perf_counter() - start

    @cached_property
    def _sampler_check(self) -> SamplerCheck | None:
        roles, limit = self.config.actor_rollout_ref, self._settings.objective.guards.sampler_gap_limit
        rollout = roles.rollout
        if limit is None or not rollout.calculate_log_probs or roles.actor.strategy not in switch.FSDP_ENGINES:
            return None
        is_raw = rollout.logprobs_mode == "raw_logprobs" and rollout.name != "sglang"  # which ignores that setting
        temperature = 1.0 if is_raw else rollout.temperature or 1.0

        def run_actor(rows: list[TokenRow]) -> list[Tensor]:
            marked = [mark_if_alone(row, self._model_config) for row in rows]
            return list(self.actor_rollout_wg.score_rows(marked, temperature)[0])

        is_cut = rollout.top_p < 1 or rollout.top_k > 0
        return SamplerCheck(self._read_sampled, run_actor, limit, is_renormalised=is_cut and not is_raw)

    def _measure_kl(self, passed: Mapping[str, Tensor]) -> None:
        """Call this before verl adapts the penalty's coefficient. `passed` holds the `KL_FIELDS` of the passed rows."""
        old, reference, mask = (passed[name] for name in KL_FIELDS)
        kl = kl_penalty(old, reference, self.config.algorithm.kl_penalty)
        self._kl = self.kl_ctrl_in_reward.value * token_sum(kl, mask)

    @property
    def _bypasses_old_pass(self) -> bool:
        return bool(OmegaConf.select(self.config, "algorithm.rollout_correction.bypass_mode"))

    def _place_old_pass(self, rows: Ints) -> tuple[Placement, WorkerOptions]:
        placement = self._dealer(self._actor).deal(self._step.screened.rows, [rows])
        return placement, self._size_micro_batches(placement, self._actor, "rollout.log_prob")

    def _place_reference_pass(self) -> tuple[Placement, WorkerOptions]:
        placement = self._dealer(self._reference).deal(self._step.screened.rows, [self._step.passed])
        role = "rollout" if self.ref_in_actor else "ref"
        return placement, self._size_micro_batches(placement, self._reference, f"{role}.log_prob")

    def _place_updates(self) -> tuple[Placement, WorkerOptions]:
        options = self._size_micro_batches(self._update.placement, self._actor, "actor.ppo")
        options[INSTRUCTIONS] = self._update.instructions
        if self._speed.skip_old_pass:
            correction: Any = self.config.algorithm.get("rollout_correction")
            options[SKIPPED_PASS] = SkippedPass(None if correction is None else dict(correction))
        return self._update.placement, options

    def _read_token_row(self, number: int) -> TokenRow:
        raise NotImplementedError

    def _read_sampled(self, number: int) -> Sampled | None:
        raise NotImplementedError

    @staticmethod
    def _name_own_metrics(metrics: Metrics) -> None:
        for name in [name for name in metrics if name.removeprefix("actor/").startswith((*OWN_METRICS, WHOLE_NAME))]:
            metrics[name.removeprefix("actor/").removeprefix(WHOLE_NAME)] = metrics.pop(name)

    def _updates_of(self, placement: Placement) -> contextlib.AbstractContextManager[None]:
        """Set the rows in one update, which verl takes to be the product of these two settings."""
        sizes = {"actor.ppo_mini_batch_size": placement.update_size, "rollout.n": 1}
        return overridden(self.config.actor_rollout_ref, sizes)

    def _dealer(self, split: Split) -> Dealer:
        return Dealer(seqlen_balancing, split, self._balances, self._speed.shared_prompt)

    def _size_micro_batches(self, placement: Placement, split: Split, role: str) -> WorkerOptions:
        limit = OmegaConf.select(self.config.actor_rollout_ref, key := f"{role}_micro_batch_size_per_gpu")
        if limit is None or self._speed.shared_prompt:  # with a shared prompt, micro-batches need not be of one size
            return {}
        size = split.micro_batch(limit, placement.update_size)  # dynamic batching does not read it
        if size != limit:
            self._announce(f"actor_rollout_ref.{key}={limit} does not divide the kept rows; using {size}.")
        return {"micro_batch_size_per_gpu": size}

    @cached_property  # Asking for the ranks is a call to every worker.
    def _actor(self) -> Split:
        ranks = max(self.actor_rollout_wg._query_dispatch_info("actor")) + 1
        return split_of_role(self.config.actor_rollout_ref.actor, ranks)

    @cached_property
    def _reference(self) -> Split:
        if self.ref_in_actor:
            return self._actor
        return split_of_role(self.config.actor_rollout_ref.ref, max(self.ref_policy_wg._query_dispatch_info("ref")) + 1)

    def _announce(self, message: str) -> None:
        if message not in self._announced:
            self._announced.add(message)
            logger.info("orarl: %s", message)
