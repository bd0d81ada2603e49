"""Works out the batch sizes that follow from a config, before any worker exists."""

import math
from collections.abc import Iterator

from omegaconf import DictConfig

from orarl.config import Settings
from orarl.config.run_checks import describe_kept_rows
from orarl.integrations.verl_plugin import switch
from orarl.training.placement import Split


def find_size_problems(config: DictConfig) -> Iterator[str]:
    """Yield the problems that verl would find only after its workers have loaded the model."""
    rollout = config.actor_rollout_ref.rollout
    sampler = rollout.tensor_model_parallel_size * rollout.data_parallel_size * rollout.pipeline_model_parallel_size
    actor = _gpus_per_rank(config.actor_rollout_ref.actor)
    misfit = f"GPUs, which does not divide trainer.nnodes * trainer.n_gpus_per_node = {_gpus(config)}"
    if _gpus(config) % sampler:
        yield f"One sampler spans {sampler} {misfit}. Lower actor_rollout_ref.rollout.tensor_model_parallel_size."
    if _gpus(config) % actor:
        yield f"One copy of the actor spans {actor} {misfit}. Lower the parallel sizes under actor_rollout_ref.actor."
    if (titan := config.actor_rollout_ref.actor.get("torchtitan")) and _gpus(config) > 1:
        kinds = ("data_parallel_shard", "data_parallel_replicate", "context_parallel")
        if all(titan[f"{kind}_size"] == 1 for kind in kinds):  # torch would take the missing group for all ranks.
            yield (
                "Without data parallelism, TorchTitan has no group of ranks to sum the loss over, and the run would "
                "hang. Set actor_rollout_ref.actor.torchtitan.data_parallel_shard_size to 2 or more."
            )


def describe_step(config: DictConfig, settings: Settings, shares_prompts: bool) -> str:
    actor = config.actor_rollout_ref.actor
    prompts = config.data.train_batch_size
    budget, uses_oracles = config.actor_rollout_ref.rollout.n, switch.uses_oracles(config)
    is_adaptive = uses_oracles and settings.sampling.adaptive
    rollouts = min(settings.sampling.round_size, budget) if is_adaptive else budget
    kept, text = describe_kept_rows(settings.method, prompts, rollouts, uses_oracles)
    if settings.imitation.share == 1:
        return f"{text}."
    if rollouts < budget:
        text = f"a prompt without an oracle gets more, within a mean of {budget} rollouts; otherwise {text}"
    split = split_of_role(actor, max(_gpus(config) // _gpus_per_rank(actor), 1))
    rows = min(actor.ppo_mini_batch_size, prompts) * kept
    text += f": {math.ceil(prompts / actor.ppo_mini_batch_size)} update(s) of {rows} rows on {split.ranks} rank(s)"
    if shares_prompts:  # the padding and the micro-batches then depend on the rows' lengths
        return f"{text}."
    if padding := split.padded(rows) - rows:
        text += f", with {padding} of padding"
    if not actor.use_dynamic_bsz and actor.ppo_micro_batch_size_per_gpu:
        text += f", in micro-batches of {split.micro_batch(actor.ppo_micro_batch_size_per_gpu, split.padded(rows))}"
    return f"{text}."


def split_of_role(role_config: DictConfig, ranks: int) -> Split:
    """Return how a role's rows divide. Only Megatron's virtual pipeline runs several micro-batches at a time."""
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
    return max(switch.sequence_ranks(actor).values())
