"""Every change that the CPU back end makes to verl and its libraries, in a run on that back end and in no other.

Each function states its target, its reason, and what would make it unnecessary.
"""

import functools
import importlib
import os
from types import ModuleType
from typing import Any

from orarl.integrations.patching import apply_on_import, replaced
from orarl.integrations.verl_cpu import PLATFORM, REHEARSAL, ROLLOUT, SAMPLE_NUMBER

_ROLLOUT_MODULE = "orarl.integrations.verl_cpu.rollout"
_POLL_SECONDS = 0.02


@functools.cache  # once in a process
def install() -> None:
    apply_on_import(
        {
            "verl.plugin.platform": _register_platform,
            "verl.utils.distributed": _use_gloo,
            "verl.utils.model": _load_critic_without_flash_attention,
            "verl.utils.ulysses": _exchange_in_one_tensor,
            "verl.utils.activation_offload": _offload_without_pinning,
            "verl.workers.engine.fsdp.transformer_impl": _adapt_engines,
            "verl.models.transformers.qwen2_vl": _give_verl_flash_attention,
            "verl.models.transformers.glm4v": _give_verl_flash_attention,
            "transformers.modeling_utils": _give_transformers_flash_attention,
            "verl.workers.rollout.base": _register_weight_sender,
            "verl.workers.rollout.replica": _register_replica,
            "verl.experimental.agent_loop.agent_loop": _number_samples,
            "verl.trainer.ppo.v1.replay_buffer": _poll_often,
            "qwen_vl_utils.vision_process": _read_videos_with_pyav,
        }
    )


def install_in_launcher() -> None:
    """The launcher imported verl before it read the preset, so it has already settled on another platform."""
    from verl.plugin.platform import get_platform, set_platform

    from orarl.integrations.verl_cpu.platform import CPUPlatform

    install()
    if not isinstance(get_platform(), CPUPlatform):
        set_platform(CPUPlatform())


def _register_platform(module: ModuleType) -> None:
    """Target: the platform registry, through its own `register`. This is the intended seam."""
    from orarl.integrations.verl_cpu.platform import CPUPlatform

    module.PlatformRegistry.register(PLATFORM)(CPUPlatform)


def _use_gloo(module: ModuleType) -> None:
    """Target: the default back end of `initialize_global_process_group_ray`.

    Reason: it would be "cpu:gloo,cpu:gloo", which torch refuses. Unnecessary once verl names the CPU only once.
    """
    initialize = module.initialize_global_process_group_ray
    vars(module)["initialize_global_process_group_ray"] = functools.partial(initialize, backend="gloo")


def _load_critic_without_flash_attention(module: ModuleType) -> None:
    """Target: `load_valuehead_model`.

    Reason: it always asks for FlashAttention. Unnecessary once it follows the model's config.
    """

    def load(local_path: str, torch_dtype: Any, model_config: Any, trust_remote_code: bool) -> Any:
        from transformers import AutoModelForTokenClassification

        return AutoModelForTokenClassification.from_pretrained(
            local_path, dtype=torch_dtype, config=model_config, trust_remote_code=trust_remote_code
        )

    vars(module)["load_valuehead_model"] = load


def _exchange_in_one_tensor(module: ModuleType) -> None:
    """Target: `all_to_all_tensor`, with which sequence parallelism trades tokens for heads.

    Reason: gloo lacks the form of `all_to_all` that takes lists. Unnecessary once it has that.
    """
    import torch

    def exchange(tensor: Any, scatter_dim: int, gather_dim: int, group: Any = None, async_op: bool = False) -> Any:
        group = group or module.get_ulysses_sequence_parallel_group()
        sent = torch.stack(tensor.tensor_split(group.size(), scatter_dim)).contiguous()
        torch.distributed.all_to_all_single(received := torch.empty_like(sent), sent, group=group)
        result = torch.cat(received.unbind(), gather_dim)
        return (lambda: result) if async_op else result

    vars(module)["all_to_all_tensor"] = exchange


def _offload_without_pinning(module: ModuleType) -> None:
    """Target: the copy that activation offload makes.

    Reason: it asks for pinned memory, which needs an accelerator. Unnecessary once verl pins only beside one.
    """
    handler = module.SynchronizedGroupOffloadHandler
    handler.offload = staticmethod(functools.partial(handler.offload, pin_memory=False))


def _adapt_engines(module: ModuleType) -> None:
    _register_engines(module)
    _leave_weights_in_place(module)
    _send_experts_whole(module)
    if os.environ.get(REHEARSAL):
        _multiply_in_float32(module)


def _register_engines(module: ModuleType) -> None:
    """Target: the engine registry, through its own `register`, and a check in FSDP 1's constructor.

    Reason: verl lists its engines for accelerators alone, and FSDP 1 refuses to broadcast weights from a CPU, which
    gloo can do. Unnecessary once both allow the CPU.
    """
    from torch.distributed.fsdp import _init_utils

    for kind, engine in (("language", module.FSDPEngineWithLMHead), ("value", module.FSDPEngineWithValueHead)):
        module.EngineRegistry.register(f"{kind}_model", ["fsdp", "fsdp2"], "cpu")(engine)
    _init_utils._check_module_states_for_sync_module_states = _do_nothing


def _leave_weights_in_place(module: ModuleType) -> None:
    """Target: the offload policies of both engines, and the two functions that move a whole model.

    Reason: they need pinned memory and a numbered device, and a reference model always offloads. Unnecessary once
    verl offloads only from an accelerator.
    """
    from torch.distributed import fsdp

    shard = module.FSDPEngine._build_fsdp_module

    @functools.wraps(shard)
    def shard_in_place(self: Any, model: Any) -> Any:
        with replaced(fsdp, CPUOffload=_do_nothing), replaced(module, CPUOffloadPolicy=_do_nothing):
            return shard(self, model)

    module.FSDPEngine._build_fsdp_module = shard_in_place
    vars(module).update(load_fsdp_model_to_gpu=_do_nothing, offload_fsdp_model_to_cpu=_do_nothing)


def _send_experts_whole(module: ModuleType) -> None:
    """Target: `unfuse_moe_params`.

    Reason: it names each expert's weights as vLLM does, and our rollout has transformers' names. Unnecessary once
    each rollout chooses its own.
    """
    vars(module)["unfuse_moe_params"] = lambda weights, model_type=None: weights


def _multiply_in_float32(module: ModuleType) -> None:
    """Target: torch's matrix products, in a process that builds an engine for a rehearsal.

    Reason: in bfloat16 a small model's step would take hours. Unnecessary once torch widens them itself.
    """
    from orarl.integrations.verl_cpu.matrix_products import sum_in_float32

    initialize = module.FSDPEngine.initialize

    @functools.wraps(initialize)
    def initialize_with_products(self: Any) -> None:
        sum_in_float32()
        initialize(self)

    module.FSDPEngine.initialize = initialize_with_products


def _give_transformers_flash_attention(module: ModuleType) -> None:
    """Target: how transformers accepts and imports `flash_attention_2`, which is verl's default.

    Reason: it needs CUDA, and verl's sequence parallelism works with no other attention. Unnecessary once
    flash-attn runs on a CPU.
    """
    from transformers import modeling_flash_attention_utils as utilities

    from orarl.integrations.verl_cpu.flash_attention import flash_attn_func, flash_attn_varlen_func

    choose = module.PreTrainedModel._check_and_adjust_attn_implementation

    @functools.wraps(choose)
    def choose_ours(self: Any, attn_implementation: str | None, *args: Any, **kwargs: Any) -> Any:
        if attn_implementation == "flash_attention_2" and self._supports_flash_attn:
            return attn_implementation
        return choose(self, attn_implementation, *args, **kwargs)

    module.PreTrainedModel._check_and_adjust_attn_implementation = choose_ours
    functions = flash_attn_func, flash_attn_varlen_func, None, utilities._pad_input, utilities._unpad_input
    utilities._lazy_imports = lambda *_, **__: functions


def _give_verl_flash_attention(module: ModuleType) -> None:
    """Target: the names that verl's own attention for Qwen2-VL and GLM-4V defines only beside flash-attn.

    Reason and end: as for transformers. Ours also takes float32, which verl would round to bfloat16.
    """
    from transformers.modeling_flash_attention_utils import lazy_import_flash_attention

    (_, attend, *_), _ = lazy_import_flash_attention("flash_attention_2")
    vars(module).update(
        flash_attn_varlen_func=attend,
        fa_peft_integration_check=lambda *states, **_: states,
        _flash_supports_window_size=True,
        _flash_supports_deterministic=False,
        _flash_use_top_left_mask=False,
    )


def _register_weight_sender(module: ModuleType) -> None:
    """Target: `_ROLLOUT_REGISTRY`. Reason: it has no public way in. Unnecessary once it has."""
    module._ROLLOUT_REGISTRY[ROLLOUT, "async"] = f"{_ROLLOUT_MODULE}.WeightSender"


def _register_replica(module: ModuleType) -> None:
    """Target: the replica registry, through its own `register`. This is the intended seam."""
    module.RolloutReplicaRegistry.register(ROLLOUT, lambda: importlib.import_module(_ROLLOUT_MODULE).Replica)


def _number_samples(module: ModuleType) -> None:
    """Target: `AgentLoopWorker._run_agent_loop`.

    Reason: a request does not say which of its prompt's rollouts it is, so a seed would fix the samples but not their
    order. Unnecessary once verl gives each request a seed.
    """
    run = module.AgentLoopWorker._run_agent_loop

    @functools.wraps(run)
    async def run_numbered(self: Any, sampling_params: dict[str, Any], trajectory: Any, **row: Any) -> Any:
        rollouts = (self.rollout_config.val_kwargs if trajectory["validate"] else self.rollout_config).n
        # V1 numbers a prompt's rollouts, and RayPPOTrainer the whole batch's.
        number = 1 + int(row["session_id"] if "session_id" in row else row.get("priority", 0) % rollouts)
        numbered = {**sampling_params, SAMPLE_NUMBER: -1 - number if trajectory["validate"] else number}
        return await run(self, numbered, trajectory, **row)

    module.AgentLoopWorker._run_agent_loop = run_numbered


def _poll_often(module: ModuleType) -> None:
    """Target: the default `poll_interval` of `ReplayBuffer`.

    Reason: it looks for finished rollouts every 2 s, longer than a small model's step.
    Unnecessary once that is a setting.
    """
    module.ReplayBuffer.__init__ = functools.partialmethod(module.ReplayBuffer.__init__, poll_interval=_POLL_SECONDS)


def _read_videos_with_pyav(module: ModuleType) -> None:
    """Target: the video reader of qwen-vl-utils, which verl decodes with, unless the user has chosen one.

    Reason: it prefers torchcodec, whose usual build loads only with CUDA's torch and the system's FFmpeg, and then
    falls back on a function that torchvision no longer has. Unnecessary once it reads with PyAV, which it installs.
    """
    from orarl.models.video import prefer_pyav

    prefer_pyav(module)


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    return None
