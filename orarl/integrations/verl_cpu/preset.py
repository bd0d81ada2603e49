"""What `+orarl=cpu` and `+orarl=rehearsal` do at launch, beyond the defaults in their YAML files.

They replace the settings that describe a command's GPUs, even on the command line, so that it need not change.
`+orarl=cpu` takes the quickest values, and `+orarl=rehearsal` replaces only what a CPU cannot do.
"""

import logging
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import psutil
import ray
from omegaconf import DictConfig, OmegaConf
from verl.trainer.ppo.utils import need_reference_policy

from orarl.errors import OraRLError
from orarl.integrations.verl_cpu import BFLOAT16, FROZEN_ROLLOUT, PLATFORM, REHEARSAL, ROLLOUT, patches
from orarl.integrations.verl_plugin.switch import SEQUENCE_RANKS

logger = logging.getLogger(__name__)

Values = dict[str, Any]  # The values of settings, under their dotted keys.

_RAY_INIT = "ray_kwargs.ray_init"
_ENVIRONMENT = f"{_RAY_INIT}.runtime_env.env_vars"
_ROLES = "actor_rollout_ref"
_ATTENTION = "override_config.attn_implementation"
_FLASH_ATTENTION = "flash_attention_2"  # verl's default, for which the back end has a stand-in

_ROLLOUT = {
    "name": ROLLOUT,
    "dtype": "float32",
    "tensor_model_parallel_size": 1,
    "data_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "expert_parallel_size": 1,
}
_FROZEN = _ROLLOUT | {"name": FROZEN_ROLLOUT}
_QUICK_MODEL = {
    _ATTENTION: "sdpa",
    "use_remove_padding": False,
    "use_fused_kernels": False,
    "use_liger": False,
    "enable_activation_offload": False,
}
_QUICK_ENGINE = {
    "param_offload": False,
    "optimizer_offload": False,
    "use_torch_compile": False,
    SEQUENCE_RANKS: 1,
    "model_dtype": "fp32",
    "mixed_precision.param_dtype": "fp32",
}
_QUICK_ROLE = {"strategy": "fsdp2", SEQUENCE_RANKS: 1}


class _Role(NamedTuple):
    """The config's sections for the actor, the reference or the critic."""

    own: str
    engine: str
    model: str


def _quick_values(config: DictConfig) -> Values:
    values = _rollout_values(config)
    for role in _roles(config):
        values |= _under(role.model, _QUICK_MODEL) | _under(role.own, _QUICK_ROLE) | _under(role.engine, _QUICK_ENGINE)
    if os.environ.get(BFLOAT16) == "1":
        values |= {f"{role.engine}.mixed_precision.param_dtype": "bf16" for role in _roles(config)}
        values[f"{_ROLES}.rollout.dtype"] = "bfloat16"
    return values


def _rehearsal_values(config: DictConfig, starts_ray: bool) -> Values:
    values = _rollout_values(config) | dict.fromkeys(_missing_micro_batch_sizes(config), 1)
    for role in _roles(config):
        values |= _under(role.model, _portable_kernels(OmegaConf.select(config, role.model)))
        values[f"{role.engine}.use_torch_compile"] = False
    if starts_ray:
        values |= {"trainer.nnodes": 1, "trainer.n_gpus_per_node": _ranks_that_fit(config)}
    return values


def count_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(min(cores, psutil.cpu_count(logical=False) or cores))


def _roles(config: DictConfig) -> Iterator[_Role]:
    for name in ("actor", "ref") if need_reference_policy(config) else ("actor",):
        yield _Role(f"{_ROLES}.{name}", f"{_ROLES}.{name}.fsdp_config", f"{_ROLES}.model")
    if _has_critic(config):
        yield _Role("critic", "critic.fsdp", "critic.model")


def _has_critic(config: DictConfig) -> bool:
    return bool(config.critic.enable or config.algorithm.adv_estimator == "gae")


def _rollout_values(config: DictConfig) -> Values:
    values = _under(f"{_ROLES}.rollout", _ROLLOUT)
    if config.actor_rollout_ref.model.lora_rank > 0:  # The rollout server takes whole weights, not adapters.
        values[f"{_ROLES}.model.lora.merge"] = True
    if config.reward.reward_model.enable:
        values |= _under("reward.reward_model.rollout", _FROZEN)
        if config.reward.reward_model.enable_resource_pool:
            values |= _under("reward.reward_model", {"nnodes": 1, "n_gpus_per_node": 1})
    if config.distillation.enabled:
        names = list(config.distillation.teacher_models)
        for name in names:
            values[f"distillation.teacher_models.{name}.num_replicas"] = 1
            values |= _under(f"distillation.teacher_models.{name}.inference", _FROZEN)
        # verl ignores its first entry as soon as there is another.
        values |= _under("distillation", {"nnodes": 1, "n_gpus_per_node": max(len(names) - 1, 1)})
    return values


def _portable_kernels(model: DictConfig) -> Values:
    values: Values = {"use_liger": False} if model.get("use_liger") else {}
    if model.get("use_fused_kernels"):
        values["fused_kernel_options.impl_backend"] = "torch"
    attention = OmegaConf.select(model, _ATTENTION, default=_FLASH_ATTENTION)
    if attention not in (_FLASH_ATTENTION, "sdpa", "eager"):
        values[_ATTENTION] = _FLASH_ATTENTION if "flash" in attention else "sdpa"
    return values


def _missing_micro_batch_sizes(config: DictConfig) -> list[str]:
    """Return the keys of unset micro-batch sizes. A command for `+orarl=cpu` may lack them, and verl has none."""
    if config.actor_rollout_ref.actor.use_dynamic_bsz:
        return []
    keys = [f"{_ROLES}.actor.ppo", f"{_ROLES}.rollout.log_prob"]
    if need_reference_policy(config):
        keys.append(f"{_ROLES}.ref.log_prob")
    if _has_critic(config):
        keys.append("critic.ppo")
    pairs = [(f"{key}_micro_batch_size_per_gpu", f"{key}_micro_batch_size") for key in keys]  # verl takes either.
    return [pair[0] for pair in pairs if not any(OmegaConf.select(config, key) for key in pair)]


def _ranks_that_fit(config: DictConfig) -> int:
    """Return a divisor of the command's GPU count that suits the cores, so that its batch sizes still divide.

    For example, 8 GPUs become 4 ranks on 6 cores. They stay 8 ranks if sequence parallelism needs 8.
    """

    def sizes(name: str) -> list[int]:
        sections = (section for role in _roles(config) for section in (role.own, role.engine))
        return [size for section in sections if (size := OmegaConf.select(config, f"{section}.{name}") or 0) > 0]

    gpus = config.trainer.nnodes * config.trainer.n_gpus_per_node
    most = max(count_cores(), 2)  # Two ranks may share one core.
    possible = [
        ranks
        for ranks in range(1, gpus + 1)
        if gpus % ranks == 0
        and all(ranks % size == 0 for size in sizes(SEQUENCE_RANKS))
        and all(ranks % size == 0 or size > ranks for size in sizes("fsdp_size"))
    ]
    return max((ranks for ranks in possible if ranks <= most), default=min(possible, default=gpus))


def _under(section: str, values: Values) -> Values:
    return {f"{section}.{key}": value for key, value in values.items()}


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
        values = _rehearsal_values(config, _starts_ray(config) and not ray.is_initialized())
    else:
        values = _quick_values(config)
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
    """Say what a rehearsal keeps in the config, and which of that it cannot do as a GPU would."""
    actor, model = config.actor_rollout_ref.actor, config.actor_rollout_ref.model
    precision = OmegaConf.select(actor.fsdp_config, "mixed_precision.param_dtype", default="bf16")
    notes = [f"{actor.strategy} in {precision}, with {'packed' if model.use_remove_padding else 'padded'} rows"]
    roles = list(_roles(config))
    attentions = [OmegaConf.select(config, f"{role.model}.{_ATTENTION}", default=_FLASH_ATTENTION) for role in roles]
    if _FLASH_ATTENTION in attentions:
        notes.append("plain PyTorch stands in for FlashAttention's kernels")
    offloads = ("param_offload", "optimizer_offload", "offload_policy")
    if any(OmegaConf.select(config, f"{role.engine}.{name}") for role in roles for name in offloads):
        notes.append("offloading moves no weights")
    logger.info("orarl: this rehearsal keeps %s.", "; ".join(notes))
    is_apart = "rehearsal" in str(config.trainer.default_local_dir)
    if config.trainer.save_freq > 0 and config.trainer.resume_mode == "auto" and not is_apart:
        logger.warning(
            "orarl: this rehearsal saves checkpoints in %s, and the same command on GPUs would resume from them. "
            "Give one of the two another trainer.default_local_dir.",
            config.trainer.default_local_dir,
        )


def _size_ray(config: DictConfig, ranks: int) -> None:
    """Share the cores among the ranks, and give a Ray that this run starts the slots that verl will ask for."""
    threads = os.environ.get("OMP_NUM_THREADS", str(max(count_cores() // ranks, 1)))
    defaults: dict[str, Any] = {f"{_ENVIRONMENT}.OMP_NUM_THREADS": threads}  # Ray's default is one thread.
    if _starts_ray(config):
        if config.trainer.nnodes != 1:
            raise OraRLError(
                f"+orarl=cpu starts Ray on one machine, not {config.trainer.nnodes}. "
                "Set trainer.nnodes=1, or RAY_ADDRESS to a running cluster."
            )
        storage_units = config.transfer_queue.backend.SimpleStorage.num_data_storage_units
        helpers = config.reward.num_workers + config.actor_rollout_ref.rollout.agent.num_workers + storage_units
        # Teachers and a reward model may have GPUs of their own, beside those that train.
        pools = [config.distillation] if config.distillation.enabled else []
        pools += [config.reward.reward_model] if config.reward.reward_model.enable_resource_pool else []
        # These are only Ray's slots. verl reserves 3 CPUs with each GPU, and a CPU for each other actor.
        defaults[f"{_RAY_INIT}.num_gpus"] = gpus = ranks + sum(pool.nnodes * pool.n_gpus_per_node for pool in pools)
        if "CUDA_VISIBLE_DEVICES" in os.environ:  # Ray wants an entry for each slot. No GPU has these numbers.
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(str(1000 + number) for number in range(gpus))
        defaults[f"{_RAY_INIT}.num_cpus"] = 3 * gpus + helpers + 4
        defaults[f"{_RAY_INIT}.address"] = "local"
        defaults[f"{_RAY_INIT}.include_dashboard"] = False
    for key, value in defaults.items():
        if OmegaConf.select(config, key) is None:
            OmegaConf.update(config, key, value, force_add=True)
