"""Checks verl's config, and any checkpoint that it would resume from, before Ray starts or any model loads."""

import contextlib
import json
import logging
import math
from collections.abc import Iterator
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from orarl.config import Settings, read_settings
from orarl.config.run_checks import check_estimator, refuse_problems
from orarl.integrations.verl_cpu import preset
from orarl.integrations.verl_plugin import switch
from orarl.integrations.verl_plugin.checkpoints import find_actor
from orarl.integrations.verl_plugin.startup.cluster import ship_tasks
from orarl.integrations.verl_plugin.startup.overrides import overridden
from orarl.integrations.verl_plugin.startup.requirements import find_size_problems, find_unmet

logger = logging.getLogger(__name__)


def _find_resume_problems(config: DictConfig) -> Iterator[str]:
    trainer, engine = config.trainer, config.actor_rollout_ref.actor.strategy
    folder = {"auto": trainer.default_local_dir, "resume_path": trainer.resume_from_path}.get(trainer.resume_mode)
    actor = find_actor(folder) if folder else None
    if actor is None or engine not in switch.FSDP_ENGINES or not (path := Path(actor, "fsdp_config.json")).exists():
        return
    saved = json.loads(path.read_bytes())
    theirs = f"{switch.FSDP_ENGINES[saved['FSDP_version'] - 1]} on {saved['world_size']} rank(s)"
    ours = f"{engine} on {trainer.nnodes * trainer.n_gpus_per_node} rank(s)"
    if theirs != ours:
        yield (
            f"It would resume from {actor.parent}, which is of {theirs}, and this run has {ours}. "
            "To start afresh, set trainer.default_local_dir to a new folder."
        )


def prepare_launch(config: DictConfig) -> bool:
    """Check a run that uses the plugin, and turn on the CPU back end if it asks. Return False for any other run."""
    is_selected = switch.is_selected(config)
    needs_no_critic = is_selected and (config.critic.enable is False or switch.uses_opd_loss(config))
    if needs_no_critic and config.algorithm.adv_estimator == "gae":
        config.algorithm.adv_estimator = "grpo"
        logger.info("orarl: using algorithm.adv_estimator=grpo, because verl's default needs a critic.")
    check_estimator(str(config.algorithm.adv_estimator), config.algorithm.get("orarl"))
    ship_tasks(config)
    if preset.is_requested(config):
        switch.require_supported()
        preset.activate(config)
    if is_selected:
        prompts = config.data.train_batch_size
        if config.actor_rollout_ref.actor.ppo_mini_batch_size > prompts:  # verl refuses this, and its default is 256.
            config.actor_rollout_ref.actor.ppo_mini_batch_size = prompts
            logger.info("orarl: using actor_rollout_ref.actor.ppo_mini_batch_size=%d, as a step has no more.", prompts)
        check_config(config)
        for warning in find_warnings(config):
            logger.warning("orarl: %s", warning)
    if uses_plugin := is_selected or preset.is_requested(config):
        refuse_problems(Settings(), _find_resume_problems(config))
    return uses_plugin


def find_warnings(config: DictConfig) -> Iterator[str]:
    """Yield a sentence for each setting that is accepted, but that may not do what its user expects."""
    actor = config.actor_rollout_ref.actor
    if actor.strategy not in switch.FSDP_ENGINES:
        yield (
            f"The plugin has never run on the engine {actor.strategy}, which also gets none of its fast paths. Watch "
            "the first steps, and see docs/status.md#status."
        )
    if actor.policy_loss.loss_mode in switch.LOSSES_BY_MICRO_BATCH:
        yield f"The {actor.policy_loss.loss_mode} loss picks tokens within a micro-batch, so it depends on their size."
    if OmegaConf.select(config, "algorithm.filter_groups.enable") and not config.trainer.use_v1:
        yield "algorithm.filter_groups has no effect, because RayPPOTrainer filters no groups. Set trainer.use_v1=true."


def fit_reward_to_template(config: DictConfig) -> None:
    """Tell the built-in tasks whether the prompts open a think block, if the run's reward function may call them."""
    path, model = config.reward.custom_reward_function.path, config.actor_rollout_ref.model
    file = Path(str(path).removeprefix("file://"))
    if not path or not (
        switch.is_selected(config) or "orarl" in path or (file.is_file() and b"orarl" in file.read_bytes())
    ):
        return
    from orarl.integrations.think_block import must_close_think_block
    from orarl.tasks.formats import THINK_VARIABLE, assume_open_think_block

    folder, options = model.tokenizer_path or model.path, config.data.apply_chat_template_kwargs
    key = "reward.custom_reward_function.reward_kwargs"
    is_open = must_close_think_block(folder, model.custom_chat_template, options, model.trust_remote_code, key)
    assume_open_think_block(is_open)
    if is_open:
        OmegaConf.update(config, f"ray_kwargs.ray_init.runtime_env.env_vars.{THINK_VARIABLE}", "1", force_add=True)


def any_batch_size(config: DictConfig) -> contextlib.AbstractContextManager[None]:
    """Satisfy verl's check that the ranks divide a step's rollouts, which is needless because our trainers pad."""
    roles, trainer = config.actor_rollout_ref, config.trainer
    factors = roles.rollout.n, trainer.nnodes, trainer.n_gpus_per_node, roles.actor.ppo_micro_batch_size_per_gpu or 1
    return overridden(roles, {"rollout.n": math.prod(factors)})


def check_config(config: DictConfig) -> Settings:
    """Return the plugin's settings, or raise with every option that the method cannot run with."""
    switch.require_supported()
    opd_defaults = {}
    if switch.uses_opd_loss(config):
        opd_defaults = {"weight": 1.0, "task_weight": 1.0 if switch.uses_oracles(config) else 0.0}
    settings = read_settings(config.algorithm.get("orarl"), opd_defaults)
    refuse_problems(settings, [*find_unmet(config, settings), *find_size_problems(config)])
    return settings
