"""What `+orarl=cpu` does at launch, beyond the defaults in its YAML file."""

import logging
import os
from typing import Any

import psutil
import ray
from omegaconf import DictConfig, OmegaConf
from verl.trainer.ppo.utils import need_reference_policy

from orarl.errors import OraRLError
from orarl.integrations.verl_cpu import PLATFORM, ROLLOUT, patches

logger = logging.getLogger(__name__)

_RAY_INIT = "ray_kwargs.ray_init"
_ENVIRONMENT = f"{_RAY_INIT}.runtime_env.env_vars"

_MODEL = {
    "override_config.attn_implementation": "sdpa",
    "use_remove_padding": False,
    "use_fused_kernels": False,
    "use_liger": False,
    "enable_activation_offload": False,
}
_ENGINE = {
    "param_offload": False,
    "optimizer_offload": False,
    "use_torch_compile": False,
    "ulysses_sequence_parallel_size": 1,
    "model_dtype": "fp32",
    "mixed_precision.param_dtype": "fp32",
}
_ROLE = {"strategy": "fsdp2", "ulysses_sequence_parallel_size": 1}
_ROLLOUT = {
    "name": ROLLOUT,
    "dtype": "float32",
    "tensor_model_parallel_size": 1,
    "data_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "expert_parallel_size": 1,
}
_NEEDS_A_GPU = {
    "trainer.v1.trainer_mode": "sync",
    "reward.reward_model.enable": False,
    "distillation.enabled": False,
}


def is_requested(config: DictConfig) -> bool:
    return bool(OmegaConf.select(config, f"{_ENVIRONMENT}.VERL_PLATFORM") == PLATFORM)


def activate(config: DictConfig) -> None:
    """Make this process and the run's config those of a CPU run, and say what was replaced."""
    replaced = replace_hardware(config)
    config.trainer.device = "cpu"  # verl has already replaced it by the accelerator that it assumed
    ranks = config.trainer.n_gpus_per_node
    is_launcher = not ray.is_initialized()  # RayPPOTrainer's runner validates the config once more
    if is_launcher or replaced:
        changes = " ".join(replaced) or "no setting replaced"
        logger.info("orarl: running %d rank(s) on the CPU, with %s.", ranks * config.trainer.nnodes, changes)
    if is_launcher:
        _size_ray(config, ranks)
    patches.install_in_launcher()


def replace_hardware(config: DictConfig) -> list[str]:
    """Returns what it replaced."""
    for key, value in _NEEDS_A_GPU.items():
        if OmegaConf.select(config, key) != value:
            raise OraRLError(f"+orarl=cpu cannot run {key}={OmegaConf.select(config, key)}. Set it to {value}.")
    if OmegaConf.select(config, "actor_rollout_ref.actor.fsdp_config") is None:
        raise OraRLError("+orarl=cpu trains with verl's FSDP2 engine. Remove model_engine and its overrides.")

    replaced = []
    for key, value in _hardware_settings(config).items():
        if OmegaConf.select(config, key) != value:
            OmegaConf.update(config, key, value, force_add=True)
            replaced.append(f"{key.removeprefix('actor_rollout_ref.')}={value}")
    return replaced


def _hardware_settings(config: DictConfig) -> dict[str, Any]:
    """Settings that describe a GPU and not the recipe. They override the command line, so that it need not change."""
    sections = {
        "actor_rollout_ref.model": _MODEL,
        "actor_rollout_ref.actor": _ROLE,
        "actor_rollout_ref.actor.fsdp_config": _ENGINE,
        "actor_rollout_ref.rollout": _ROLLOUT,
    }
    if need_reference_policy(config):
        sections |= {"actor_rollout_ref.ref": _ROLE, "actor_rollout_ref.ref.fsdp_config": _ENGINE}
    if config.critic.enable or config.algorithm.adv_estimator == "gae":
        sections |= {"critic.model": _MODEL, "critic": _ROLE, "critic.fsdp": _ENGINE}
    if config.actor_rollout_ref.model.lora_rank > 0:  # the rollout takes whole weights, not adapters
        sections["actor_rollout_ref.model.lora"] = {"merge": True}
    return {f"{section}.{key}": value for section, values in sections.items() for key, value in values.items()}


def _size_ray(config: DictConfig, ranks: int) -> None:
    """Share the cores among the ranks, and give a Ray that this run starts the slots that verl will ask for."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(cores, psutil.cpu_count(logical=False) or cores)
    # Left alone, Ray gives each worker one thread.
    defaults: dict[str, Any] = {
        f"{_ENVIRONMENT}.OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(cores // ranks, 1)))
    }
    address = OmegaConf.select(config, f"{_RAY_INIT}.address") or os.environ.get("RAY_ADDRESS")
    if address in (None, "local"):
        if config.trainer.nnodes != 1:
            raise OraRLError(
                f"+orarl=cpu starts Ray on one machine, not {config.trainer.nnodes}. "
                "Set trainer.nnodes=1, or RAY_ADDRESS to a running cluster."
            )
        storage_units = config.transfer_queue.backend.SimpleStorage.num_data_storage_units
        helpers = config.reward.num_workers + config.actor_rollout_ref.rollout.agent.num_workers + storage_units
        # Slots, not hardware: verl reserves a GPU and 3 CPUs for each rank, and a CPU for each of its other actors.
        defaults[f"{_RAY_INIT}.num_gpus"] = ranks
        defaults[f"{_RAY_INIT}.num_cpus"] = 3 * ranks + helpers + 4
        defaults[f"{_RAY_INIT}.address"] = "local"
        defaults[f"{_RAY_INIT}.include_dashboard"] = False
    for key, value in defaults.items():
        if OmegaConf.select(config, key) is None:
            OmegaConf.update(config, key, value, force_add=True)
