"""The settings of a command that describe its GPUs, and their values on the CPU.

They override the command line, so that it need not change. `+orarl=cpu` takes the quickest values, and
`+orarl=rehearsal` replaces only what a CPU cannot do.
"""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import psutil
from omegaconf import DictConfig, OmegaConf
from verl.trainer.ppo.utils import need_reference_policy

from orarl.integrations.verl_cpu import BFLOAT16, FROZEN_ROLLOUT, ROLLOUT
from orarl.integrations.verl_plugin.switch import SEQUENCE_RANKS

Values = dict[str, Any]  # The values of settings, under their dotted keys.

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


def quick_values(config: DictConfig) -> Values:
    values = _rollout_values(config)
    for role in _roles(config):
        values |= _under(role.model, _QUICK_MODEL) | _under(role.own, _QUICK_ROLE) | _under(role.engine, _QUICK_ENGINE)
    if os.environ.get(BFLOAT16) == "1":
        values |= {f"{role.engine}.mixed_precision.param_dtype": "bf16" for role in _roles(config)}
        values[f"{_ROLES}.rollout.dtype"] = "bfloat16"
    return values


def rehearsal_values(config: DictConfig, starts_ray: bool) -> Values:
    values = _rollout_values(config) | dict.fromkeys(_missing_micro_batch_sizes(config), 1)
    for role in _roles(config):
        values |= _under(role.model, _portable_kernels(OmegaConf.select(config, role.model)))
        values[f"{role.engine}.use_torch_compile"] = False
    if starts_ray:
        values |= {"trainer.nnodes": 1, "trainer.n_gpus_per_node": _ranks_that_fit(config)}
    return values


def describe_stand_ins(config: DictConfig) -> list[str]:
    """Return a note on each thing that a rehearsal keeps in the config but cannot do as a GPU would."""
    roles = list(_roles(config))
    notes = []
    attentions = [OmegaConf.select(config, f"{role.model}.{_ATTENTION}", default=_FLASH_ATTENTION) for role in roles]
    if _FLASH_ATTENTION in attentions:
        notes.append("plain PyTorch stands in for FlashAttention's kernels")
    offloads = ("param_offload", "optimizer_offload", "offload_policy")
    if any(OmegaConf.select(config, f"{role.engine}.{name}") for role in roles for name in offloads):
        notes.append("offloading moves no weights")
    return notes


def count_further_gpus(config: DictConfig) -> int:
    """Return the GPUs that verl will reserve for teachers and for a reward model, beside those that train."""
    pools = [config.distillation] if config.distillation.enabled else []
    pools += [config.reward.reward_model] if config.reward.reward_model.enable_resource_pool else []
    return sum(pool.nnodes * pool.n_gpus_per_node for pool in pools)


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
