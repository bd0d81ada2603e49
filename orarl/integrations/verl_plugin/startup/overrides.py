"""Changes verl's config, either for the whole run or for one call of a stock method."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

from orarl.config import Objective
from orarl.integrations.verl_plugin import switch


def adjust_config(config: DictConfig) -> list[str]:
    """Set what the method needs and the user left open, before any worker copies the config. Describe each change."""
    actor, rollout = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout
    changes = []

    def change(key: str, value: Any, because: str) -> None:
        OmegaConf.update(config.actor_rollout_ref, key, value)
        changes.append(f"actor_rollout_ref.{key}={value}, because {because}.")

    if actor.loss_agg_mode == "seq-mean-token-sum-norm" and actor.loss_scale_factor is None:
        change("actor.loss_scale_factor", rollout.response_length, "the loss would depend on each micro-batch's width")
    if actor.freeze_vision_tower and actor.strategy == "fsdp" and not actor.fsdp_config.use_orig_params:
        change("actor.fsdp_config.use_orig_params", True, "FSDP cannot otherwise freeze a part of a model")
    if not config.trainer.use_v1:
        prompts = config.data.get("gen_batch_size") or config.data.train_batch_size
        if prompts % rollout.agent.num_workers:  # a group's sessions share their prompt, so they run on one worker
            workers = max(count for count in range(1, rollout.agent.num_workers) if prompts % count == 0)
            change("rollout.agent.num_workers", workers, f"RayPPOTrainer needs it to divide a step's {prompts} prompts")
    return changes


def adjust_for_objective(config: DictConfig, objective: Objective) -> list[str]:
    """Tell the workers of the teacher, and make rewards optional if they train nothing. Describe each change."""
    roles, teacher = config.actor_rollout_ref, objective.teacher
    if objective.teacher_weights:
        temperature = teacher.temperature or max(roles.rollout.temperature, 1e-8)  # verl's floor for the student
        values = {"path": teacher.path, "temperature": temperature, "offload": teacher.offload}
        OmegaConf.update(roles, switch.TEACHER_KEY, values, force_add=True)

    manager = config.reward.reward_manager
    has_stock_manager = manager.source == "register" and manager.name == "naive"
    has_own_reward = config.reward.custom_reward_function.path or not has_stock_manager
    if objective.opd.task_weight or switch.uses_oracles(config) or has_own_reward:
        return []
    manager.source = "importlib"
    manager.name = "OptionalReward"
    manager.module.path = "pkg://orarl.integrations.verl_plugin.optional_reward"
    return ["rewards for the metrics only, because opd.task_weight is 0. A sample that verl cannot score gets 0."]


@contextlib.contextmanager
def overridden(config: DictConfig, values: Mapping[str, Any]) -> Iterator[None]:
    """Change the config inside a `with` block. The workers have their own copies, and see no change."""
    before = {key: OmegaConf.select(config, key) for key in values}
    try:
        for key, value in values.items():
            OmegaConf.update(config, key, value)
        yield
    finally:
        for key, value in before.items():
            OmegaConf.update(config, key, value)
