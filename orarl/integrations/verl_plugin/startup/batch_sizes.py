"""The batch sizes that follow from a config, worked out before any worker exists."""

import math

from omegaconf import DictConfig

from orarl.config import OraRLConfig, kept_per_group
from orarl.integrations.verl_plugin import switch
from orarl.training.placement import Split


def find_size_problems(config: DictConfig) -> list[str]:
    """What verl would find only once its workers have loaded the model."""
    roles, gpus = config.actor_rollout_ref, _gpus(config)
    rollout = roles.rollout
    sampler = rollout.tensor_model_parallel_size * rollout.data_parallel_size * rollout.pipeline_model_parallel_size
    return [
        f"{name} spans {size} GPUs, which does not divide trainer.nnodes * trainer.n_gpus_per_node = {gpus}. "
        f"Lower {keys}."
        for name, size, keys in (
            ("One sampler", sampler, "actor_rollout_ref.rollout.tensor_model_parallel_size"),
            ("One copy of the actor", _gpus_per_rank(roles.actor), "the parallel sizes under actor_rollout_ref.actor"),
        )
        if gpus % size
    ]


def describe_step(config: DictConfig, method: OraRLConfig, shares_prompts: bool) -> str:
    actor, rollouts = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout.n
    prompts, has_oracles = config.data.train_batch_size, switch.uses_oracles(config)
    kept = kept_per_group(method, rollouts) if has_oracles else rollouts
    split = split_of_role(actor, max(_gpus(config) // _gpus_per_rank(actor), 1))
    rows = min(actor.ppo_mini_batch_size, prompts) * kept
    text = (
        f"each of a step's {prompts} prompts gets {rollouts} rollout(s){' and an oracle' * has_oracles}, "
        f"and {kept} of them train: "
        f"{math.ceil(prompts / actor.ppo_mini_batch_size)} update(s) of {rows} rows on {split.ranks} rank(s)"
    )
    if shares_prompts:  # the padding and the micro-batches then depend on the rows' lengths
        return f"{text}."
    if padding := split.padded(rows) - rows:
        text += f", with {padding} of padding"
    if not actor.use_dynamic_bsz and actor.ppo_micro_batch_size_per_gpu:
        text += f", in micro-batches of {split.micro_batch(actor.ppo_micro_batch_size_per_gpu, split.padded(rows))}"
    return f"{text}."


def split_of_role(role_config: DictConfig, ranks: int) -> Split:
    """Only Megatron's virtual pipeline runs micro-batches in groups, by default as large as the pipeline."""
    megatron = role_config.get("megatron") or {}
    if (megatron.get("virtual_pipeline_model_parallel_size") or 1) == 1:
        return Split(ranks)
    group = megatron["override_transformer_config"].get("microbatch_group_size_per_vp_stage")
    return Split(ranks, group or megatron["pipeline_model_parallel_size"])


def _gpus(config: DictConfig) -> int:
    return int(config.trainer.nnodes * config.trainer.n_gpus_per_node)


def _gpus_per_rank(actor: DictConfig) -> int:
    if actor.strategy == "megatron":
        return math.prod(
            actor.megatron[f"{kind}_parallel_size"] for kind in ("tensor_model", "pipeline_model", "context")
        )
    sizes = (section.get("ulysses_sequence_parallel_size") or 1 for section in (actor, actor.get("fsdp_config") or {}))
    return int(max(sizes))
