"""Every change that the plugin makes to verl. None alters a run that selects nothing of ours.

Each function states its target, its reason, and what would make it unnecessary.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from orarl.integrations.patching import apply_on_import, replaced
from orarl.integrations.verl_plugin import switch


def install() -> None:
    apply_on_import({"verl.utils.config": _check_before_launch})
    if switch.is_supported():  # on another version these could break stock runs; the check above refuses ours
        apply_on_import(
            {
                "verl.trainer.ppo.core_algos": _register_estimator_and_loss,
                "verl.experimental.agent_loop.agent_loop": _add_oracle_loop,
                "verl.trainer.ppo.v1.trainer_sync": _choose_v1_trainer,
                "verl.trainer.ppo.ray_trainer": _choose_legacy_trainer,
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
        from orarl.integrations.verl_plugin.startup import preflight

        if not preflight.prepare_launch(config):
            return validate_config(config, *args, **kwargs)
        _check_nodes_on_connecting()
        if switch.is_selected(config) and "use_critic" in kwargs:  # verl decided before `gae` was replaced
            kwargs["use_critic"] = False
        with preflight.any_batch_size(config):
            return validate_config(config, *args, **kwargs)

    vars(module)["validate_config"] = validate_with_plugin


@functools.cache  # once in a process
def _check_nodes_on_connecting() -> None:
    """Target: the launcher's next `ray.init`.

    Reason: verl then at once starts its trainer on any node, and on one without the plugin none of our code would run
    to say so. Unnecessary once verl calls a plugin between the two.
    """
    import ray

    from orarl.integrations.launch.ray_nodes import check_nodes

    if ray.is_initialized():
        return check_nodes()
    init = ray.init

    @functools.wraps(init)
    def init_and_check(*args: Any, **kwargs: Any) -> Any:
        ray.init = init
        context = init(*args, **kwargs)
        check_nodes()
        return context

    ray.init = init_and_check


def _register_estimator_and_loss(module: ModuleType) -> None:
    """Target: the two registries, through their own functions. This is the intended seam."""
    from orarl.integrations.verl_plugin.startup.estimator import compute_orarl_advantage
    from orarl.integrations.verl_plugin.startup.policy_loss import compute_opd_loss

    module.register_adv_est(switch.ESTIMATOR)(compute_orarl_advantage)
    module.register_policy_loss(switch.OPD_LOSS)(compute_opd_loss)


def _add_oracle_loop(module: ModuleType) -> None:
    _register_oracle_loop(module)
    _reuse_row_inputs(module)


def _reuse_row_inputs(module: ModuleType) -> None:
    """Target: `AgentLoopWorker._compute_multi_modal_inputs`, for the outputs of our agent loop alone.

    Reason: it runs the processor on a prompt's media twice for every row. Unnecessary once a loop can return them.
    """
    compute = module.AgentLoopWorker._compute_multi_modal_inputs

    @functools.wraps(compute)
    def reuse_or_compute(self: Any, output: Any, input_ids: Any) -> Any:
        inputs = (output.multi_modal_data or {}).get(switch.ROW_INPUTS)
        return compute(self, output, input_ids) if inputs is None else dict(inputs)  # verl takes entries out of it

    module.AgentLoopWorker._compute_multi_modal_inputs = reuse_or_compute


def _register_oracle_loop(module: ModuleType) -> None:
    """Target: `_agent_loop_registry`.

    Reason: its `register` decorator needs the class, which cannot be imported while verl's package is half loaded.
    Unnecessary once `register` takes a class's name.
    """
    module._agent_loop_registry[switch.ORACLE_LOOP] = {
        "_target_": "orarl.integrations.verl_plugin.rollout.oracle_loop.OracleLoop"
    }


def _choose_v1_trainer(module: ModuleType) -> None:
    _choose_trainer(module.PPOTrainerSync, "trainer.v1", "V1Trainer")


def _choose_legacy_trainer(module: ModuleType) -> None:
    _choose_trainer(module.RayPPOTrainer, "trainer.legacy", "LegacyTrainer")


def _choose_trainer(stock: Any, our_module: str, our_class: str) -> None:
    """Target: `__new__` of verl's two synchronous trainers, which leaves the classes in place for everyone else.

    Reason: an estimator can neither add rows nor drop them, and verl treats any trainer not named `sync` as
    asynchronous. Unnecessary once an estimator can choose its trainer.
    """

    def new(cls: type, config: Any = None, *args: Any, **kwargs: Any) -> Any:
        if cls is stock and config is not None and switch.is_selected(config):
            cls = getattr(importlib.import_module(f"{__package__}.{our_module}"), our_class)
        return object.__new__(cls)

    stock.__new__ = staticmethod(new)


@contextlib.contextmanager
def micro_batches_of(batches: list[list[int]]) -> Iterator[None]:
    """Target: the FSDP engine's `prepare_micro_batches`, during one pass of our worker. `batches` hold row numbers.

    Reason: it would count a group's prompt for each row, and part its rows. Unnecessary once it is a method.
    """
    from verl.utils.tensordict_utils import index_select_tensor_dict
    from verl.workers.engine.fsdp import transformer_impl

    def prepare(data: Any, **_: Any) -> tuple[list[Any], list[list[int]]]:
        return [index_select_tensor_dict(data, rows) for rows in batches], batches

    with replaced(transformer_impl, prepare_micro_batches=prepare):
        yield


def one_model_at_a_time() -> contextlib.AbstractContextManager[None]:
    """Target: the FSDP engine's `apply_monkey_patch`, while our worker builds a model.

    Reason: it changes classes, and so every other model of theirs. Unnecessary once it changes only its argument.
    """
    from verl.workers.engine.fsdp import transformer_impl

    from orarl.integrations.verl_plugin.worker.isolation import patch_one_model

    return replaced(transformer_impl, apply_monkey_patch=patch_one_model)


def sharded_with_the_root(layer: Any) -> contextlib.AbstractContextManager[None]:
    """Target: verl's choice of the modules that FSDP2 shards on their own, while our worker shards a model.

    Reason: it takes an untied last layer. Fused kernels never call that, so they fail on its shard or, for Qwen3-VL,
    give it one rank's gradient; and with an adapter it cannot be wrapped. Unnecessary once verl leaves it out then.
    """
    from verl.utils import fsdp_utils

    select = fsdp_utils._select_fsdp2_wrap_targets

    def select_others(*args: Any) -> list[Any]:
        return [module for module in select(*args) if module is not layer]

    return replaced(fsdp_utils, _select_fsdp2_wrap_targets=select_others)


def offload_handlers_into(found: list[Any]) -> contextlib.AbstractContextManager[None]:
    """Target: `get_activation_offload_context`, while our worker shards a model.

    Reason: verl keeps the handler in a closure, and we must reset it. Unnecessary once each forward pass resets it.
    """
    from verl.utils import activation_offload

    make = activation_offload.get_activation_offload_context

    def make_and_note(*args: Any, **kwargs: Any) -> Any:
        context, commit = make(*args, **kwargs)
        found.append(context.offload_handler)
        return context, commit

    return replaced(activation_offload, get_activation_offload_context=make_and_note)


@contextlib.contextmanager
def legacy_advantages_from(compute: Callable[[Any], Any]) -> Iterator[None]:
    """Target: `compute_advantage`, while our subclass of RayPPOTrainer trains.

    Reason: its `fit` calls a function, where other stages are methods. Unnecessary once that is a method too.
    """
    from verl.trainer.ppo import ray_trainer

    with replaced(ray_trainer, compute_advantage=lambda batch, **_: compute(batch)):
        yield
