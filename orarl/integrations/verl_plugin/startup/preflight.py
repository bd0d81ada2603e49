"""Checks of verl's config that run before Ray starts or any model loads."""

import contextlib
import logging
import math

from omegaconf import DictConfig, OmegaConf

from orarl.config import PREFIX, TRAINER_SECTIONS, Settings, find_too_few_rollouts, read_settings
from orarl.errors import OraRLError
from orarl.integrations.verl_cpu import preset
from orarl.integrations.verl_plugin import switch
from orarl.integrations.verl_plugin.startup.batch_sizes import find_size_problems
from orarl.integrations.verl_plugin.startup.overrides import overridden
from orarl.integrations.verl_plugin.startup.requirements import find_unmet
from orarl.integrations.verl_plugin.startup.shipping import ship_tasks

logger = logging.getLogger(__name__)


def prepare_launch(config: DictConfig) -> bool:
    """Check a run that uses the plugin and turn on the CPU back end if asked. Any other gives False, untouched."""
    estimator = str(OmegaConf.select(config, "algorithm.adv_estimator"))
    if estimator != switch.ESTIMATOR and estimator.lower() == switch.ESTIMATOR:
        raise OraRLError(f"Estimator names are in lower case: set algorithm.adv_estimator={switch.ESTIMATOR}.")
    is_selected = switch.is_selected(config)
    if is_selected and estimator == "gae" and (config.critic.enable is False or switch.uses_opd_loss(config)):
        config.algorithm.adv_estimator = estimator = "grpo"
        logger.info("orarl: using algorithm.adv_estimator=grpo, because verl's default needs a critic.")
    if estimator != switch.ESTIMATOR and (idle := _idle_settings(config)):
        logger.warning("orarl: %s has no effect, because algorithm.adv_estimator is %s.", idle, estimator)
    ship_tasks(config)
    if preset.is_requested(config):
        switch.require_supported()
        preset.activate(config)
    if is_selected:
        check_config(config)
        if (loss := config.actor_rollout_ref.actor.policy_loss.loss_mode) in switch.LOSSES_BY_MICRO_BATCH:
            logger.warning("orarl: the %s loss picks tokens within a micro-batch, so it depends on their size.", loss)
    return is_selected or preset.is_requested(config)


def _idle_settings(config: DictConfig) -> str:
    """Those of the method, in a run without it. The oracle's text also serves the teacher's template."""
    section = OmegaConf.select(config, PREFIX)
    if section is None or not switch.is_selected(config) or not isinstance(section, DictConfig):
        return "" if section is None else PREFIX
    used = [*TRAINER_SECTIONS, *["oracle"] * bool(OmegaConf.select(section, "teacher.template"))]
    return ", ".join(f"{PREFIX}.{key!s}" for key in section if key not in used)


def any_batch_size(config: DictConfig) -> contextlib.AbstractContextManager[None]:
    """Pass verl's check that the ranks divide a step's rollouts. Our trainers pad, so they need not."""
    if not switch.is_selected(config):
        return contextlib.nullcontext()
    roles, trainer = config.actor_rollout_ref, config.trainer
    factors = roles.rollout.n, trainer.nnodes, trainer.n_gpus_per_node, roles.actor.ppo_micro_batch_size_per_gpu or 1
    return overridden(roles, {"rollout.n": math.prod(factors)})


def check_config(config: DictConfig) -> Settings:
    """Return the plugin's settings, or raise with every option that the method cannot run with."""
    switch.require_supported()
    opd_defaults = (
        {"weight": 1.0, "task_weight": float(switch.uses_oracles(config))} if switch.uses_opd_loss(config) else {}
    )
    settings = read_settings(config.algorithm.get("orarl"), opd_defaults)
    problems = [*find_unmet(config, settings), *find_size_problems(config)]

    if switch.uses_oracles(config) and not (config.trainer.val_only and config.trainer.val_before_train):
        key = "actor_rollout_ref.rollout.n"
        problems += find_too_few_rollouts(settings.method, OmegaConf.select(config, key), key)
    if problems:
        subject = f"algorithm.adv_estimator={switch.ESTIMATOR}" if switch.uses_oracles(config) else "orarl's trainer"
        raise OraRLError("\n- ".join([f"{subject} cannot start:", *problems]))
    return settings
