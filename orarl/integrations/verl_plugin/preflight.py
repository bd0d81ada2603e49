"""Checks of verl's config that run before Ray starts or any model loads."""

import logging
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf

from orarl.config import PREFIX, Settings, min_policy_rows, read_settings
from orarl.errors import OraRLError
from orarl.integrations.verl_cpu import preset
from orarl.integrations.verl_plugin import host

logger = logging.getLogger(__name__)

SINGLE_TURN_LOOP = "single_turn_agent"


@dataclass(frozen=True)
class Requirement:
    key: str
    value: Any
    because: str


_REQUIREMENTS = (
    Requirement("trainer.use_v1", True, "only the V1 trainer adds oracle rows"),
    Requirement("trainer.v1.trainer_mode", "sync", "the asynchronous trainers add no oracle rows"),
    Requirement("trainer.v1.sync.parameter_sync_step", 1, "all prompts of a step are planned together"),
    Requirement(
        "trainer.v1.sampler.custom_sampler.path", None, "a custom sampler may separate a group from its oracle"
    ),
    Requirement("trainer.v1.sampler.sync_refill_failed_groups", False, "an oracle would hide that its group failed"),
    Requirement("algorithm.use_kl_in_reward", False, "rows are dropped before the KL is known (use_kl_loss works)"),
    Requirement("algorithm.rollout_correction.bypass_mode", False, "an oracle has no log-probs from the sampler"),
    Requirement("algorithm.filter_groups.enable", False, "the filter would count the oracle as a rollout"),
    Requirement("critic.enable", False, "the method uses no critic"),
    Requirement("reward.reward_model.enable", False, "only a reward function can score the oracles"),
    Requirement("distillation.enabled", False, "it would distil on the oracle rows, which the student did not sample"),
    Requirement("skip.rollout_tq.enable", False, "cached rollouts come without their oracles"),
    Requirement("actor_rollout_ref.rollout.multi_turn.enable", False, "an oracle is a single turn"),
    Requirement("actor_rollout_ref.rollout.agent.default_agent_loop", SINGLE_TURN_LOOP, "an oracle is a single turn"),
    Requirement("actor_rollout_ref.rollout.agent.agent_loop_manager_class", None, "it may not run the oracle's loop"),
    Requirement("actor_rollout_ref.rollout.enable_rollout_routing_replay", False, "an oracle has no recorded routes"),
)


def prepare_launch(config: DictConfig) -> None:
    """Check a run that uses the plugin and turn on the CPU back end if asked. Any other run is left as it is."""
    estimator = str(OmegaConf.select(config, "algorithm.adv_estimator"))
    if estimator == host.ESTIMATOR:
        check_config(config)
    elif estimator.lower() == host.ESTIMATOR:
        raise OraRLError(f"Estimator names are in lower case: set algorithm.adv_estimator={host.ESTIMATOR}.")
    elif OmegaConf.select(config, PREFIX) is not None:
        logger.warning("orarl: %s has no effect, because algorithm.adv_estimator is %s.", PREFIX, estimator)
    if preset.is_requested(config):
        host.require_supported()
        preset.activate(config)


def check_config(config: DictConfig) -> Settings:
    """Return the plugin's settings, or raise with every option that the method cannot run with."""
    host.require_supported()
    settings = read_settings(config.algorithm.get("orarl"))
    problems = []
    for requirement in _REQUIREMENTS:
        value = OmegaConf.select(config, requirement.key, default=requirement.value)
        if (value or None) != (requirement.value or None):  # false and null both mean off
            fix = "null" if requirement.value is None else requirement.value
            problems.append(f"{requirement.key}={value} is not supported: {requirement.because}. Set it to {fix}.")

    rollouts, needed = config.actor_rollout_ref.rollout.n, min_policy_rows(settings.method)
    only_validates = config.trainer.val_only and config.trainer.val_before_train
    if rollouts < needed and not only_validates:
        problems.append(
            f"actor_rollout_ref.rollout.n={rollouts} is too few to keep keep_positive + keep_negative = {needed} rows. "
            f"Raise it to at least {needed} (the paper uses 8), lower those two, or keep all rows with "
            f"++{PREFIX}.prune=false."
        )
    if problems:
        raise OraRLError("\n- ".join([f"algorithm.adv_estimator={host.ESTIMATOR} cannot start:", *problems]))
    return settings
