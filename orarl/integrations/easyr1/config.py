"""Adds the section `algorithm.orarl` to EasyR1's config, and checks that config before Ray starts."""

import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from verl.trainer.config import AlgorithmConfig, PPOConfig

import orarl
from orarl.config import PREFIX, TRAINER_SECTIONS, Settings, kept_per_group, read_settings
from orarl.config.run_checks import ESTIMATOR, check_estimator, refuse_problems
from orarl.errors import OraRLError
from orarl.integrations.easyr1.scoring import THINKS_KEY, TIMEOUT_KEY
from orarl.integrations.think_block import must_close_think_block

logger = logging.getLogger(__name__)

TASKS = "orarl"  # the value of `worker.reward.reward_function` that selects our tasks


@dataclass
class Algorithm(AlgorithmConfig):
    orarl: dict[str, Any] = field(default_factory=dict)


@dataclass
class Config(PPOConfig):
    algorithm: Algorithm = field(default_factory=Algorithm)
    prepare_data: ClassVar[Callable[[Any, str | None, str], None]]  # The launcher lends us this from the toolkit.

    @property
    def settings(self) -> Settings:
        return read_settings(self.algorithm.orarl)

    @property
    def uses_oracles(self) -> bool:
        return bool(self.algorithm.adv_estimator == ESTIMATOR)

    @property
    def needs_our_trainer(self) -> bool:
        return self.uses_oracles or any(name in self.algorithm.orarl for name in TRAINER_SECTIONS)

    @property
    def has_kl_in_reward(self) -> bool:
        return not (self.algorithm.disable_kl or self.algorithm.use_kl_loss)

    @property
    def ranks(self) -> int:
        """Return the number of data-parallel ranks."""
        return max(int(self.trainer.nnodes * self.trainer.n_gpus_per_node // self.worker.actor.ulysses_size), 1)

    def deep_post_init(self) -> None:
        """Check and complete the config. EasyR1's `main` calls this once it has read the arguments."""
        reward = self.worker.reward
        uses_tasks = reward.reward_function == TASKS
        if uses_tasks:
            reward.reward_function = f"{Path(orarl.__path__[0], 'easyr1.py')}:compute_score"
        self._check_paths()
        super().deep_post_init()
        settings = self.settings
        check_estimator(self.algorithm.adv_estimator, self.algorithm.orarl)
        if self.needs_our_trainer:
            refuse_problems(settings, [*self._find_unsupported(settings), *self._find_size_problems(settings)])
        if self.needs_our_trainer and settings.console.brief and "file" not in self.trainer.logger:
            self.trainer.logger = (*self.trainer.logger, "file")
        if settings.replaces_reference:  # It takes over the imitated actor shard by shard.
            self.worker.ref.fsdp.use_orig_params = self.worker.actor.fsdp.use_orig_params
        teacher = settings.objective.teacher.path
        if teacher and os.path.exists(teacher):
            self.algorithm.orarl["teacher"]["path"] = os.path.abspath(teacher)  # as EasyR1 does, for Ray's workers
        if uses_tasks:
            Config.prepare_data(self.data, reward.reward_function_kwargs.get("task"), self.trainer.save_checkpoint_path)
        setattr(reward, THINKS_KEY, self._must_close_think_block())
        setattr(reward, TIMEOUT_KEY, settings.time.reward_timeout if self.needs_our_trainer else 0)

    def _must_close_think_block(self) -> bool:
        model, key = self.worker.actor.model, "worker.reward.reward_function_kwargs"
        template = self.data.override_chat_template and Path(self.data.override_chat_template).read_text()
        path = model.tokenizer_path or model.model_path
        return must_close_think_block(path, template, {}, model.trust_remote_code, key)

    def fit_to_data(self, dataset: Any) -> None:
        """Use micro-batches of one row if the data mixes images and videos.

        A model calls its vision tower once for each kind in a micro-batch, and all ranks must call it equally often.
        """
        if dataset.mixes_media and self.trainer.nnodes * self.trainer.n_gpus_per_node > 1:
            logger.info("orarl: using micro-batches of one row, because the data has both images and videos.")
            self.worker.actor.micro_batch_size_per_device_for_update = 1
            for role in (self.worker.actor, self.worker.ref):
                role.dynamic_batching = False
                role.micro_batch_size_per_device_for_experience = 1

    def _check_paths(self) -> None:
        """Raise for a missing file or folder, because EasyR1 would go on without it."""
        function = self.worker.reward.reward_function
        if not function:
            raise OraRLError(f"Set worker.reward.reward_function to FILE.py:NAME, or to {TASKS} for orarl's tasks.")
        paths = {"worker.reward.reward_function": function.rsplit(":", 1)[0]}
        paths |= {f"data.{k}": getattr(self.data, k) for k in ("image_dir", "format_prompt", "override_chat_template")}
        for key, path in paths.items():
            if path is not None and not os.path.exists(path):
                raise OraRLError(f"{key} names {path}, which does not exist. A relative path starts at {Path.cwd()}.")

    def _find_unsupported(self, settings: Settings) -> Iterator[str]:
        algorithm, actor, objective = self.algorithm, self.worker.actor, settings.objective
        if algorithm.adv_estimator not in ("grpo", ESTIMATOR):
            yield f"algorithm.adv_estimator={algorithm.adv_estimator} has no {PREFIX}. Set it to grpo or {ESTIMATOR}."
        if actor.ulysses_size > 1 and objective.needs_whole_logits:
            yield (
                "The anchor, offline.preferred_weight and guards.kl_every need whole rows of logits. "
                "Set worker.actor.ulysses_size=1."
            )
        if actor.fsdp.enable_cpu_offload and (objective.offline.path is not None or settings.imitation.share):
            yield (
                "worker.actor.fsdp.enable_cpu_offload allows one micro-batch in an update, and SFT and demonstrations "
                "have their own. Use worker.actor.offload instead."
            )
        if objective.opd.first and algorithm.online_filtering:
            yield f"A stage of distillation has no groups to filter. To add the losses, set {PREFIX}.opd.weight."
        if not objective.opd.task_weight and not objective.opd.weight:
            yield f"{PREFIX}.opd.task_weight=0 leaves nothing to train. Set {PREFIX}.opd.weight=1."

    def _find_size_problems(self, settings: Settings) -> Iterator[str]:
        """Yield the problems that EasyR1's workers would find only after they have started."""
        actor, rollouts = self.worker.actor, self.worker.rollout.n
        key = "worker.actor.micro_batch_size_per_device_for_update"
        micro_batch = actor.micro_batch_size_per_device_for_update
        share = actor.global_batch_size * rollouts // self.ranks
        division = (
            f"EasyR1 gives each of {self.ranks} rank(s) {share} of an update's {actor.global_batch_size} x {rollouts} "
            f"rollouts, in whole micro-batches of {micro_batch}."
        )
        if share == 0:
            yield f"{division} Raise worker.actor.global_batch_size to {self.ranks}."
        elif share % micro_batch:
            yield f"{division} Set {key} to one of {[size for size in range(1, share + 1) if share % size == 0]}."
        if actor.fsdp.enable_cpu_offload:
            limit = "worker.actor.fsdp.enable_cpu_offload allows one micro-batch in an update."
            if share != micro_batch:
                yield f"{limit} Set {key}={share}, or use worker.actor.offload instead."
            elif self.uses_oracles and kept_per_group(settings.method, rollouts) > rollouts:
                yield f"{limit} Keep at most {rollouts} rows a prompt, or use worker.actor.offload instead."
