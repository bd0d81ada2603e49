"""The index of the patches that the CPU back end makes to verl and its libraries, in its own runs and in no other."""

import functools
import os
import pkgutil
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from orarl.integrations.patching import Patch, when_imported
from orarl.integrations.verl_cpu import FROZEN_ROLLOUT, PLATFORM, REHEARSAL, ROLLOUT, SAMPLE_NUMBER, do_nothing
from orarl.models.cpu.kernels import flash_attn_func, flash_attn_varlen_func, sum_in_float32
from orarl.models.media import prefer_pyav

_ENGINE_MODULE = "verl.workers.engine.fsdp.transformer_impl"
_POLL_SECONDS = 0.02

WEIGHT_SENDER = Patch(
    target="verl.workers.rollout.base",
    members=("_ROLLOUT_REGISTRY",),
    reason="This registry has no public way in, unlike those of the platform, the engines and the replica.",
    remove_when="It has one.",
)
USE_GLOO = Patch(
    target="verl.utils.distributed",
    members=("initialize_global_process_group_ray",),
    reason='Its default back end would be "cpu:gloo,cpu:gloo", which torch refuses.',
    remove_when="verl names the CPU only once.",
)
BROADCAST_FROM_CPU = Patch(
    target="torch.distributed.fsdp._init_utils",
    members=("_check_module_states_for_sync_module_states",),
    reason="FSDP 1 refuses to broadcast weights from a CPU, although gloo can do so.",
    remove_when="FSDP 1 allows the CPU.",
)
EXCHANGE_ONE_TENSOR = Patch(
    target="verl.utils.ulysses",
    members=("all_to_all_tensor",),
    reason="Sequence parallelism trades tokens for heads with the `all_to_all` that takes lists, which gloo lacks.",
    remove_when="gloo has that form.",
)
OFFLOAD_UNPINNED = Patch(
    target="verl.utils.activation_offload:SynchronizedGroupOffloadHandler",
    members=("offload",),
    reason="It copies activations to pinned memory, which needs an accelerator.",
    remove_when="verl pins memory only beside an accelerator.",
)
WEIGHTS_STAY = Patch(
    target=_ENGINE_MODULE,
    members=("CPUOffloadPolicy", "load_fsdp_model_to_gpu", "offload_fsdp_model_to_cpu"),
    reason="Offloading weights needs pinned memory and a numbered device, and a reference model always offloads.",
    remove_when="verl offloads only from an accelerator.",
)
# The engine imports FSDP 1's offload policy while it shards a model, so that policy is replaced only during the call.
SHARD_IN_PLACE = replace(WEIGHTS_STAY, target=f"{_ENGINE_MODULE}:FSDPEngine", members=("_build_fsdp_module",))
FSDP1_WEIGHTS_STAY = replace(WEIGHTS_STAY, target="torch.distributed.fsdp", members=("CPUOffload",))
EXPERTS_STAY_FUSED = Patch(
    target=_ENGINE_MODULE,
    members=("unfuse_moe_params",),
    reason="It names each expert's weights as vLLM does, and our rollout server has transformers' names.",
    remove_when="Each rollout back end chooses its own names.",
)
FLOAT32_PRODUCTS = Patch(
    target=f"{_ENGINE_MODULE}:FSDPEngine",
    members=("initialize",),
    reason="A rehearsal's step would take hours in bfloat16, so its workers replace torch's matrix products.",
    remove_when="torch sums 16-bit products in float32 on a CPU.",
)
CRITIC_ATTENTION = Patch(
    target="verl.utils.model",
    members=("load_valuehead_model",),
    reason="It always asks for FlashAttention.",
    remove_when="It follows the model's config.",
)
ACCEPT_FLASH_ATTENTION = Patch(
    target="transformers.modeling_utils:PreTrainedModel",
    members=("_check_and_adjust_attn_implementation",),
    reason="flash-attn needs CUDA, but it is verl's default and the only attention for its sequence parallelism.",
    remove_when="flash-attn runs on a CPU.",
)
IMPORT_FLASH_ATTENTION = replace(
    ACCEPT_FLASH_ATTENTION, target="transformers.modeling_flash_attention_utils", members=("_lazy_imports",)
)
_FLASH_ATTENTION_NAMES = {
    "flash_attn_varlen_func": flash_attn_varlen_func,
    "fa_peft_integration_check": lambda *states, **_: states,
    "_flash_supports_window_size": True,
    "_flash_supports_deterministic": False,
    "_flash_use_top_left_mask": False,
}
QWEN2_VL_ATTENTION = Patch(
    target="verl.models.transformers.qwen2_vl",
    members=tuple(_FLASH_ATTENTION_NAMES),
    reason="verl's own attention defines these names only beside flash-attn, and rounds float32 to bfloat16 for it.",
    remove_when=ACCEPT_FLASH_ATTENTION.remove_when,
)
GLM4V_ATTENTION = replace(QWEN2_VL_ATTENTION, target="verl.models.transformers.glm4v")
NUMBER_ROLLOUTS = Patch(
    target="verl.experimental.agent_loop.agent_loop:AgentLoopWorker",
    members=("_run_agent_loop",),
    reason="A request does not say which of its prompt's rollouts it is, so a seed would not fix their order.",
    remove_when="verl gives each request a seed.",
)
POLL_OFTEN = Patch(
    target="verl.trainer.ppo.v1.replay_buffer:ReplayBuffer",
    members=("__init__",),
    reason="By default it looks for finished rollouts every 2 s, which is longer than a small model's step.",
    remove_when="The interval is a setting.",
)
PYAV_READER = Patch(
    target="qwen_vl_utils.vision_process",
    members=("VIDEO_READER_BACKENDS", "FORCE_QWENVL_VIDEO_READER"),
    reason="It prefers torchcodec, whose usual build loads only with CUDA's torch and the system's FFmpeg, and then "
    "falls back on a function that torchvision no longer has.",
    remove_when="It reads with PyAV, which it installs.",
)


@functools.cache  # This runs once in a process.
def install() -> None:
    """Register the back end with verl and make the patches, each when the host imports its module."""
    when_imported("verl.plugin.platform", _register_platform)
    when_imported(_ENGINE_MODULE, _register_engines)
    when_imported("verl.workers.rollout.replica", _register_replica)
    sender = {(ROLLOUT, "async"): f"{__package__}.rollout.WeightSender"}
    WEIGHT_SENDER.on_import(lambda module: module._ROLLOUT_REGISTRY.update(sender))
    USE_GLOO.wrap_on_import(initialize_global_process_group_ray=_with_defaults(backend="gloo"))
    BROADCAST_FROM_CPU.set_on_import(_check_module_states_for_sync_module_states=do_nothing)
    EXCHANGE_ONE_TENSOR.set_on_import(all_to_all_tensor=_exchange_one_tensor)
    OFFLOAD_UNPINNED.on_import(_offload_unpinned)
    WEIGHTS_STAY.set_on_import(**dict.fromkeys(WEIGHTS_STAY.members, do_nothing))
    SHARD_IN_PLACE.wrap_on_import(_build_fsdp_module=_shard_in_place)
    EXPERTS_STAY_FUSED.set_on_import(unfuse_moe_params=lambda weights, model_type=None: weights)
    if os.environ.get(REHEARSAL):
        FLOAT32_PRODUCTS.wrap_on_import(initialize=_initialize_with_float32_products)
    CRITIC_ATTENTION.set_on_import(load_valuehead_model=_load_critic)
    ACCEPT_FLASH_ATTENTION.wrap_on_import(_check_and_adjust_attn_implementation=_accept_flash_attention)
    IMPORT_FLASH_ATTENTION.set_on_import(_lazy_imports=_import_flash_attention)
    QWEN2_VL_ATTENTION.set_on_import(**_FLASH_ATTENTION_NAMES)
    GLM4V_ATTENTION.set_on_import(**_FLASH_ATTENTION_NAMES)
    NUMBER_ROLLOUTS.wrap_on_import(_run_agent_loop=_run_numbered)
    POLL_OFTEN.wrap_on_import(__init__=_with_defaults(poll_interval=_POLL_SECONDS))
    PYAV_READER.on_import(prefer_pyav)


def install_in_launcher() -> None:
    """Also replace the platform, because the launcher imported verl and chose one before it read the preset."""
    from verl.plugin.platform import get_platform, set_platform

    from orarl.integrations.verl_cpu.platform import CPUPlatform

    install()
    if not isinstance(get_platform(), CPUPlatform):
        set_platform(CPUPlatform())


def _register_platform(module: Any) -> None:
    module.PlatformRegistry.register(PLATFORM)(pkgutil.resolve_name(f"{__package__}.platform:CPUPlatform"))


def _register_engines(module: Any) -> None:
    for kind, engine in (("language", module.FSDPEngineWithLMHead), ("value", module.FSDPEngineWithValueHead)):
        module.EngineRegistry.register(f"{kind}_model", ["fsdp", "fsdp2"], "cpu")(engine)


def _register_replica(module: Any) -> None:
    for name, kind in {ROLLOUT: "Replica", FROZEN_ROLLOUT: "FrozenReplica"}.items():
        load = functools.partial(pkgutil.resolve_name, f"{__package__}.rollout:{kind}")
        module.RolloutReplicaRegistry.register(name, load)


def _with_defaults(**defaults: Any) -> Callable[..., Any]:
    return lambda stock, *args, **kwargs: stock(*args, **defaults | kwargs)


def _exchange_one_tensor(
    tensor: Any, scatter_dim: int, gather_dim: int, group: Any = None, async_op: bool = False
) -> Any:
    from verl.utils.ulysses import get_ulysses_sequence_parallel_group

    group = group or get_ulysses_sequence_parallel_group()
    sent = torch.stack(tensor.tensor_split(group.size(), scatter_dim)).contiguous()
    received = torch.empty_like(sent)
    torch.distributed.all_to_all_single(received, sent, group=group)
    result = torch.cat(received.unbind(), gather_dim)
    return (lambda: result) if async_op else result


def _offload_unpinned(handler: Any) -> None:
    OFFLOAD_UNPINNED.set(handler, offload=staticmethod(functools.partial(handler.offload, pin_memory=False)))


def _shard_in_place(shard: Callable[..., Any], engine: Any, model: Any) -> Any:
    with FSDP1_WEIGHTS_STAY.during(torch.distributed.fsdp, CPUOffload=do_nothing):
        return shard(engine, model)


def _initialize_with_float32_products(initialize: Callable[..., None], engine: Any) -> None:
    sum_in_float32()
    initialize(engine)


def _load_critic(local_path: str, torch_dtype: Any, model_config: Any, trust_remote_code: bool) -> Any:
    from transformers import AutoModelForTokenClassification

    return AutoModelForTokenClassification.from_pretrained(
        local_path, dtype=torch_dtype, config=model_config, trust_remote_code=trust_remote_code
    )


def _accept_flash_attention(
    choose: Callable[..., Any], model: Any, attn_implementation: str | None, *args: Any, **kwargs: Any
) -> Any:
    if attn_implementation == "flash_attention_2" and model._supports_flash_attn:
        return attn_implementation
    return choose(model, attn_implementation, *args, **kwargs)


def _import_flash_attention(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    from transformers.modeling_flash_attention_utils import _pad_input, _unpad_input

    return flash_attn_func, flash_attn_varlen_func, None, _pad_input, _unpad_input


async def _run_numbered(
    run: Callable[..., Any], worker: Any, sampling_params: dict[str, Any], trajectory: Any, **row: Any
) -> Any:
    rollouts = (worker.rollout_config.val_kwargs if trajectory["validate"] else worker.rollout_config).n
    # V1 numbers a prompt's rollouts, and RayPPOTrainer numbers those of the whole batch.
    number = 1 + int(row["session_id"] if "session_id" in row else row.get("priority", 0) % rollouts)
    numbered = {**sampling_params, SAMPLE_NUMBER: -1 - number if trajectory["validate"] else number}
    return await run(worker, numbered, trajectory, **row)
