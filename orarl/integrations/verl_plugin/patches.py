"""Every change that the plugin makes to verl. None alters a run that selects neither `orarl` nor one of its presets.

Each function states its target, its reason, and what would make it unnecessary.
"""

import functools
from types import ModuleType
from typing import Any

from orarl.integrations.patching import apply_on_import
from orarl.integrations.verl_plugin import host


def install() -> None:
    apply_on_import({"verl.utils.config": _check_before_launch})
    if host.is_supported():  # on another version these could break stock runs; the check above refuses ours
        apply_on_import(
            {
                "verl.trainer.ppo.core_algos": _register_estimator,
                "verl.experimental.agent_loop.agent_loop": _register_oracle_loop,
                "verl.trainer.ppo.v1.trainer_sync": _choose_trainer,
            }
        )


def _check_before_launch(module: ModuleType) -> None:
    """Target: `validate_config`.

    Reason: it is the last call that sees the config before Ray starts, so errors come early and a preset can act.
    Unnecessary once verl lets a plugin inspect the config at launch.
    """
    validate_config = module.validate_config

    @functools.wraps(validate_config)
    def validate_with_plugin(config: Any, *args: Any, **kwargs: Any) -> Any:
        from orarl.integrations.verl_plugin.preflight import prepare_launch

        prepare_launch(config)
        return validate_config(config, *args, **kwargs)

    vars(module)["validate_config"] = validate_with_plugin


def _register_estimator(module: ModuleType) -> None:
    """Target: the estimator registry, through its own `register_adv_est`. This is the intended seam."""
    from orarl.integrations.verl_plugin.estimator import compute_orarl_advantage

    module.register_adv_est(host.ESTIMATOR)(compute_orarl_advantage)


def _register_oracle_loop(module: ModuleType) -> None:
    """Target: `_agent_loop_registry`.

    Reason: its `register` decorator needs the class, which cannot be imported while verl's package is half loaded.
    Unnecessary once `register` takes a class's name.
    """
    module._agent_loop_registry[host.ORACLE_LOOP] = {
        "_target_": "orarl.integrations.verl_plugin.oracle_loop.OracleLoop"
    }


def _choose_trainer(module: ModuleType) -> None:
    """Target: `PPOTrainerSync.__new__`, which leaves the class and its registry entry in place for everyone else.

    Reason: an estimator can neither add rows nor drop them, and verl treats any trainer not named `sync` as
    asynchronous. Unnecessary once an estimator can choose its trainer.
    """
    stock = module.PPOTrainerSync

    def new(cls: type, config: Any = None, *args: Any, **kwargs: Any) -> Any:
        if cls is stock and config is not None and host.is_selected(config):
            from orarl.integrations.verl_plugin.trainer_v1 import OraRLTrainer

            return object.__new__(OraRLTrainer)
        return object.__new__(cls)

    stock.__new__ = staticmethod(new)
