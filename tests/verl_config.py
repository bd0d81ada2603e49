"""verl's real config, composed as its command line would."""

from hydra import compose, initialize_config_module


def verl_config(*overrides):
    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose("ppo_trainer", list(overrides))
