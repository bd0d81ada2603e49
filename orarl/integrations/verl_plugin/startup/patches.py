"""The index of the patches that act at launch. Every `import verl` loads this file, so its functions import late."""

import functools
from collections.abc import Callable
from typing import Any

from orarl.integrations.patching import Patch, when_imported
from orarl.integrations.verl_plugin import switch

CHECK_BEFORE_LAUNCH = Patch(
    target="verl.utils.config",
    members=("validate_config",),
    reason="It is the last call that sees the config before Ray starts, so errors come early and a preset can act.",
    remove_when="verl lets a plugin inspect the config at launch.",
)
CHECK_NODES = Patch(
    target="ray",
    members=("init",),
    reason="Right after this call verl starts its trainer on any node. On a node without the plugin, none of our code "
    "would run to say so.",
    remove_when="verl calls a plugin between connecting to Ray and starting the trainer.",
)
TOOLS_APART = Patch(
    target="verl.tools.function_tool",
    members=("FUNCTION_TOOL_REGISTRY",),
    reason="It refuses a tool that is defined twice in a process. The reward function's file may define the tools too, "
    "and the driver loads that file again to try the oracles.",
    remove_when="A file can be loaded twice.",
)


def install_launch_check() -> None:
    CHECK_BEFORE_LAUNCH.wrap_on_import(validate_config=_validate_with_plugin)


def install() -> None:
    when_imported("verl.trainer.ppo.core_algos", _register_estimator_and_loss)


def _validate_with_plugin(validate_config: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
    from orarl.integrations.verl_plugin.startup import preflight

    if preflight.prepare_launch(config):
        _check_nodes_on_connecting()
    preflight.fit_reward_to_template(config)
    if not switch.is_selected(config):
        return validate_config(config, *args, **kwargs)
    if "use_critic" in kwargs:  # verl decided this before `gae` was replaced.
        kwargs["use_critic"] = False
    with preflight.any_batch_size(config):
        return validate_config(config, *args, **kwargs)


@functools.cache  # This runs once in a process.
def _check_nodes_on_connecting() -> None:
    import ray

    from orarl.integrations.verl_plugin.startup.cluster import check_nodes

    def init_and_check(init: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        CHECK_NODES.set(ray, init=init)
        context = init(*args, **kwargs)
        check_nodes()
        return context

    if ray.is_initialized():
        check_nodes()
    else:
        CHECK_NODES.wrap(ray, init=init_and_check)


def _register_estimator_and_loss(core_algos: Any) -> None:
    from orarl.integrations.verl_plugin.startup.registered import compute_opd_loss, compute_orarl_advantage

    core_algos.register_adv_est(switch.ESTIMATOR)(compute_orarl_advantage)
    core_algos.register_policy_loss(switch.OPD_LOSS)(compute_opd_loss)
