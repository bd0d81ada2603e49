"""Every change that the CPU back end makes to verl, in the processes of a run with `+orarl=cpu` and in no other.

Each function states its target, its reason, and what would make it unnecessary.
"""

import functools
import importlib
from types import ModuleType
from typing import Any

from orarl.integrations.patching import apply_on_import
from orarl.integrations.verl_cpu import PLATFORM, ROLLOUT, SAMPLE_NUMBER

_ROLLOUT_MODULE = "orarl.integrations.verl_cpu.rollout"
_POLL_SECONDS = 0.02


@functools.cache  # once in a process
def install() -> None:
    apply_on_import(
        {
            "verl.plugin.platform": _register_platform,
            "verl.utils.distributed": _use_gloo,
            "verl.utils.model": _load_critic_without_flash_attention,
            "verl.workers.engine.fsdp.transformer_impl": _register_engines,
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


def _register_engines(module: ModuleType) -> None:
    """Target: the engine registry, which gets verl's own FSDP2 engines for the CPU, and their `CPUOffloadPolicy`.

    Reason: a reference model always offloads to pinned memory, which needs an accelerator. Unnecessary once verl
    registers these engines for the CPU and offloads only from an accelerator.
    """
    module.EngineRegistry.register("language_model", "fsdp2", "cpu")(module.FSDPEngineWithLMHead)
    module.EngineRegistry.register("value_model", "fsdp2", "cpu")(module.FSDPEngineWithValueHead)
    vars(module)["CPUOffloadPolicy"] = lambda **_: None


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
    from orarl.integrations.video import prefer_pyav

    prefer_pyav(module)
