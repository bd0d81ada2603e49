"""EasyR1's config with the section `algorithm.orarl`, and its checks, which run before Ray starts."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from verl.trainer.config import AlgorithmConfig, PPOConfig

import orarl
from orarl.config import PREFIX, TRAINER_SECTIONS, Settings, find_too_few_rollouts, kept_per_group, read_settings
from orarl.errors import OraRLError
from orarl.integrations.easyr1.task_data import use_prepared_data

logger = logging.getLogger(__name__)

ESTIMATOR = "orarl"
TASKS = "orarl"  # as `worker.reward.reward_function`


@dataclass
class Algorithm(AlgorithmConfig):
    orarl: dict[str, Any] = field(default_factory=dict)


@dataclass
class Config(PPOConfig):
    algorithm: Algorithm = field(default_factory=Algorithm)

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
        """Data-parallel ones."""
        return max(int(self.trainer.nnodes * self.trainer.n_gpus_per_node // self.worker.actor.ulysses_size), 1)

    @property
    def kept_per_prompt(self) -> int:
        rollouts: int = self.worker.rollout.n
        return kept_per_group(self.settings.method, rollouts) if self.uses_oracles else rollouts

    def deep_post_init(self) -> None:
        """EasyR1's `main` calls this once it has read the arguments."""
        reward, uses_tasks = self.worker.reward, self.worker.reward.reward_function == TASKS
        if uses_tasks:
            reward.reward_function = f"{Path(orarl.__path__[0], 'easyr1.py')}:compute_score"
        self._check_paths()
        super().deep_post_init()
        self._check()
        if (teacher := self.settings.objective.teacher.path) and os.path.exists(teacher):
            self.algorithm.orarl["teacher"]["path"] = os.path.abspath(teacher)  # as EasyR1 does, for Ray's workers
        if uses_tasks:
            use_prepared_data(self.data, reward.reward_function_kwargs.get("task"), self.trainer.save_checkpoint_path)

    def fit_to_data(self, dataset: Any) -> None:
        """A model calls its vision tower once for images and once for videos, and sharded ranks must call it alike."""
        if dataset.mixes_media and self.trainer.nnodes * self.trainer.n_gpus_per_node > 1:
            logger.info("orarl: using micro-batches of one row, because the data has both images and videos.")
            self.worker.actor.micro_batch_size_per_device_for_update = 1
            for role in (self.worker.actor, self.worker.ref):
                role.dynamic_batching, role.micro_batch_size_per_device_for_experience = False, 1

    def _check_paths(self) -> None:
        """EasyR1 would go on without them."""
        if not (function := self.worker.reward.reward_function):
            raise OraRLError(f"Set worker.reward.reward_function to FILE.py:NAME, or to {TASKS} for orarl's tasks.")
        paths = {"worker.reward.reward_function": function.rsplit(":", 1)[0]}
        paths |= {f"data.{k}": getattr(self.data, k) for k in ("image_dir", "format_prompt", "override_chat_template")}
        for key, path in paths.items():
            if path is not None and not os.path.exists(path):
                raise OraRLError(f"{key} names {path}, which does not exist. A relative path starts at {Path.cwd()}.")

    def _check(self) -> None:
        settings, estimator = self.settings, self.algorithm.adv_estimator
        if estimator != ESTIMATOR and estimator.lower() == ESTIMATOR:
            raise OraRLError(f"Estimator names are in lower case: set algorithm.adv_estimator={ESTIMATOR}.")
        used = [*TRAINER_SECTIONS, *["oracle"] * bool(settings.objective.teacher.template)]
        if not self.uses_oracles and (idle := [f"{PREFIX}.{key}" for key in self.algorithm.orarl if key not in used]):
            logger.warning("orarl: %s has no effect, as algorithm.adv_estimator is %s.", ", ".join(idle), estimator)
        if self.needs_our_trainer and (problems := list(self._find_problems(settings))):
            raise OraRLError("\n- ".join(["this run cannot start:", *problems]))

    def _find_problems(self, settings: Settings) -> Iterator[str]:
        algorithm, actor, rollouts = self.algorithm, self.worker.actor, self.worker.rollout.n
        if algorithm.adv_estimator not in ("grpo", ESTIMATOR):
            yield f"algorithm.adv_estimator={algorithm.adv_estimator} has no {PREFIX}. Set it to grpo or {ESTIMATOR}."
        if algorithm.online_filtering:
            yield "algorithm.online_filtering drops the groups that only an oracle or a teacher can teach. Turn it off."
        objective = settings.objective
        if actor.ulysses_size > 1 and (
            objective.anchor.weight or objective.offline.preferred_weight or objective.guards.kl_every
        ):
            yield (
                "The anchor, offline.preferred_weight and guards.kl_every need whole rows of logits. "
                "Set worker.actor.ulysses_size=1."
            )
        if actor.fsdp.enable_cpu_offload and objective.offline.path is not None:
            yield (
                "worker.actor.fsdp.enable_cpu_offload allows one micro-batch in an update, and demonstrations add "
                "their own. Use worker.actor.offload instead."
            )
        if settings.objective.scaling.per_task and settings.method.advantages == "sft":
            yield f"{PREFIX}.scaling.per_task would erase the advantages of `sft`. Set it to false."
        if not settings.objective.opd.task_weight and not settings.objective.opd.weight:
            yield f"{PREFIX}.opd.task_weight=0 leaves nothing to train. Set {PREFIX}.opd.weight=1."
        if self.uses_oracles:
            yield from find_too_few_rollouts(settings.method, rollouts, "worker.rollout.n")

        # EasyR1's workers make this check, on the rollouts, once they have started.
        prompts, micro_batch = actor.global_batch_size, actor.micro_batch_size_per_device_for_update
        if (share := prompts * rollouts // self.ranks) % micro_batch or not share:
            sizes = [size for size in range(1, share + 1) if share % size == 0]
            fix = f"Set worker.actor.micro_batch_size_per_device_for_update to one of {sizes}"
            yield (
                f"EasyR1 gives each of {self.ranks} rank(s) {share} of an update's {prompts} x {rollouts} rollouts, in "
                f"whole micro-batches of {micro_batch}. "
                f"{fix if share else f'Raise worker.actor.global_batch_size to {self.ranks}'}."
            )
        if actor.fsdp.enable_cpu_offload and (share != micro_batch or self.kept_per_prompt > rollouts):
            fix = f"Set worker.actor.micro_batch_size_per_device_for_update={share}"
            yield (
                "worker.actor.fsdp.enable_cpu_offload allows one micro-batch in an update. "
                f"{fix if share != micro_batch else f'Keep at most {rollouts} rows a prompt'}, or use "
                "worker.actor.offload instead."
            )
