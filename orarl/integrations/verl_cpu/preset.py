"""What `+orarl=cpu` and `+orarl=rehearsal` do at launch, beyond the defaults in their YAML files."""

import logging
import os
from typing import Any

import ray
from omegaconf import DictConfig, OmegaConf

from orarl.errors import OraRLError
from orarl.integrations.verl_cpu import PLATFORM, REHEARSAL, hardware, patches

logger = logging.getLogger(__name__)

_RAY_INIT = "ray_kwargs.ray_init"
_ENVIRONMENT = f"{_RAY_INIT}.runtime_env.env_vars"


def is_requested(config: DictConfig) -> bool:
    return bool(OmegaConf.select(config, f"{_ENVIRONMENT}.VERL_PLATFORM") == PLATFORM)


def activate(config: DictConfig) -> None:
    """Make this process and the run's config those of a CPU run, and say what was replaced."""
    replaced = replace_hardware(config)
    config.trainer.device = "cpu"  # verl has already set this to the accelerator that it assumed.
    ranks = config.trainer.n_gpus_per_node
    is_launcher = not ray.is_initialized()  # RayPPOTrainer's runner validates the config once more.
    if is_launcher or replaced:
        changes = " ".join(replaced) or "no setting replaced"
        logger.info("orarl: running %d rank(s) on the CPU, with %s.", ranks * config.trainer.nnodes, changes)
    if is_launcher:
        if _is_rehearsal(config):
            _describe_rehearsal(config)
        _size_ray(config, ranks)
    patches.install_in_launcher()


def replace_hardware(config: DictConfig) -> list[str]:
    """Replace the settings that describe GPUs, and return each change as `key=value`."""
    name = "+orarl=rehearsal" if _is_rehearsal(config) else "+orarl=cpu"
    if config.trainer.use_v1 and config.trainer.v1.trainer_mode == "separate_async":
        raise OraRLError(f"{name} has no sampler apart from its ranks. Set trainer.v1.trainer_mode=colocate_async.")
    if OmegaConf.select(config, "actor_rollout_ref.actor.fsdp_config") is None:
        raise OraRLError(f"{name} trains with verl's FSDP engines. Remove model_engine and its overrides.")

    if _is_rehearsal(config):
        values = hardware.rehearsal_values(config, _starts_ray(config) and not ray.is_initialized())
    else:
        values = hardware.quick_values(config)
    replaced = []
    for key, value in values.items():
        if OmegaConf.select(config, key) != value:
            OmegaConf.update(config, key, value, force_add=True)
            replaced.append(f"{key.removeprefix('actor_rollout_ref.')}={value}")
    return replaced


def _is_rehearsal(config: DictConfig) -> bool:
    return bool(OmegaConf.select(config, f"{_ENVIRONMENT}.{REHEARSAL}"))


def _starts_ray(config: DictConfig) -> bool:
    return (OmegaConf.select(config, f"{_RAY_INIT}.address") or os.environ.get("RAY_ADDRESS")) in (None, "local")


def _describe_rehearsal(config: DictConfig) -> None:
    actor, model = config.actor_rollout_ref.actor, config.actor_rollout_ref.model
    precision = OmegaConf.select(actor.fsdp_config, "mixed_precision.param_dtype", default="bf16")
    kept = f"{actor.strategy} in {precision}, with {'packed' if model.use_remove_padding else 'padded'} rows"
    logger.info("orarl: this rehearsal keeps %s.", "; ".join([kept, *hardware.describe_stand_ins(config)]))
    is_apart = "rehearsal" in str(config.trainer.default_local_dir)
    if config.trainer.save_freq > 0 and config.trainer.resume_mode == "auto" and not is_apart:
        logger.warning(
            "orarl: this rehearsal saves checkpoints in %s, and the same command on GPUs would resume from them. "
            "Give one of the two another trainer.default_local_dir.",
            config.trainer.default_local_dir,
        )


def _size_ray(config: DictConfig, ranks: int) -> None:
    """Share the cores among the ranks, and give a Ray that this run starts the slots that verl will ask for."""
    threads = os.environ.get("OMP_NUM_THREADS", str(max(hardware.count_cores() // ranks, 1)))
    defaults: dict[str, Any] = {f"{_ENVIRONMENT}.OMP_NUM_THREADS": threads}  # Ray's default is one thread.
    if _starts_ray(config):
        if config.trainer.nnodes != 1:
            raise OraRLError(
                f"+orarl=cpu starts Ray on one machine, not {config.trainer.nnodes}. "
                "Set trainer.nnodes=1, or RAY_ADDRESS to a running cluster."
            )
        storage_units = config.transfer_queue.backend.SimpleStorage.num_data_storage_units
        helpers = config.reward.num_workers + config.actor_rollout_ref.rollout.agent.num_workers + storage_units
        # These are only Ray's slots. verl reserves 3 CPUs with each GPU, and a CPU for each other actor.
        defaults[f"{_RAY_INIT}.num_gpus"] = gpus = ranks + hardware.count_further_gpus(config)
        if "CUDA_VISIBLE_DEVICES" in os.environ:  # Ray wants an entry for each slot. No GPU has these numbers.
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(str(1000 + number) for number in range(gpus))
        defaults[f"{_RAY_INIT}.num_cpus"] = 3 * gpus + helpers + 4
        defaults[f"{_RAY_INIT}.address"] = "local"
        defaults[f"{_RAY_INIT}.include_dashboard"] = False
    for key, value in defaults.items():
        if OmegaConf.select(config, key) is None:
            OmegaConf.update(config, key, value, force_add=True)
