"""The values that the method requires of verl's settings, each with its reason, and the batch sizes that follow."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from omegaconf import DictConfig, OmegaConf

from orarl.config import PREFIX, OraRLConfig, Settings
from orarl.config.run_checks import describe_kept_rows
from orarl.integrations.verl_plugin import switch
from orarl.integrations.verl_plugin.startup.overrides import is_correction_misled
from orarl.training.placement import Split

_ACTOR, _ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"


@dataclass(frozen=True)
class Requirement:
    key: str
    value: Any
    because: str


ALWAYS = (
    Requirement("trainer.v1.sync.parameter_sync_step", 1, "all prompts of a step are planned together"),
    Requirement("trainer.v1.colocate_async.parameter_sync_step", 1, "all prompts of a step are planned together"),
    Requirement(
        "trainer.v1.sampler.custom_sampler.path", None, "a custom sampler may separate a group from its oracle"
    ),
    Requirement("critic.enable", False, "the method uses no critic"),
    Requirement("skip.rollout_tq.enable", False, "cached rollouts come without their oracles"),
    Requirement(f"{_ROLLOUT}.agent.agent_loop_manager_class", None, "it may not run the oracle's loop"),
    Requirement(f"{_ROLLOUT}.enable_rollout_routing_replay", False, "an oracle has no recorded routes"),
)


def find_unmet(config: DictConfig, settings: Settings) -> Iterator[str]:
    """Yield a sentence for each setting that must change, with its reason."""
    general = [*ALWAYS, *_required_by_other_settings(config, settings.method)]
    if not switch.uses_oracles(config):
        because = "the trainer that adds the objective's terms and the fast paths lacks it"
        general = [replace(requirement, because=because) for requirement in general]
        if config.algorithm.adv_estimator == "gae":
            yield (
                "algorithm.adv_estimator=gae is not supported beside the objective's terms or the fast paths, because "
                f"it needs a critic. Set it to {switch.ESTIMATOR}, grpo or another estimator without one."
            )
        elif settings.objective.scaling.per_task:
            because = f"{PREFIX}.scaling.per_task scales only the advantages of that estimator and of ours"
            general.append(Requirement("algorithm.adv_estimator", "grpo", because))
    for requirement in (*general, *_required_by_objective(config, settings)):
        value = OmegaConf.select(config, requirement.key, default=requirement.value)
        if (value or None) != (requirement.value or None):  # false and null both mean off
            fix = "null" if requirement.value is None else requirement.value
            yield f"{requirement.key}={value} is not supported: {requirement.because}. Set it to {fix}."
    opd, rollouts = settings.objective.opd, config.actor_rollout_ref.rollout.n
    if config.algorithm.adv_estimator == "grpo" and rollouts == 1 and opd.weight and opd.task_weight:
        yield (
            "With actor_rollout_ref.rollout.n=1, GRPO has no group to compare a rollout with, and would reinforce "
            "every one that scores above 0. Set it to 4 or more, or distil alone with +orarl=opd and no "
            f"{PREFIX}.opd.task_weight."
        )
    teacher = settings.objective.teacher
    if switch.uses_opd_loss(config) and teacher.path is None and not teacher.is_served:
        yield f"The policy loss {switch.OPD_LOSS} needs a teacher. Set {PREFIX}.teacher.path to a Hugging Face model."


def _required_by_objective(config: DictConfig, settings: Settings) -> Iterator[Requirement]:
    objective, actor = settings.objective, config.actor_rollout_ref.actor
    if objective.opd.task_weight != 1:
        because = f"{PREFIX}.opd.task_weight weighs the PPO half of that loss alone"
        yield Requirement(f"{_ACTOR}.policy_loss.loss_mode", switch.OPD_LOSS, because)
    if objective.opd.first:
        because = f"a stage of distillation has one rollout for each prompt. To add the losses, set {PREFIX}.opd.weight"
        yield Requirement("algorithm.filter_groups.enable", False, because)
        yield Requirement("trainer.v1.trainer_mode", "sync", because)
        yield Requirement("trainer.v1.sampler.sync_refill_failed_groups", False, because)
    if actor.strategy not in switch.FSDP_ENGINES:
        yield Requirement(f"{PREFIX}.guards.on_nonfinite", "stop", f"{actor.strategy} may step before it reports a NaN")

    adds_passes = (
        objective.loads_teacher
        or objective.offline.path
        or objective.guards.kl_every
        or settings.imitation.share
        or objective.opd.first
    )
    if adds_passes and actor.strategy not in switch.FSDP_ENGINES:
        yield Requirement(f"{_ACTOR}.strategy", "fsdp2", "SFT, a teacher, demonstrations and guards.kl_every need FSDP")
    elif objective.needs_whole_logits:
        because = "the anchor, offline.preferred_weight and guards.kl_every need whole rows of plain logits"
        yield Requirement("actor_rollout_ref.model.use_fused_kernels", False, because)
        yield Requirement(f"{_ACTOR}.fsdp_config.pad_to_length", False, because)
        for key in switch.sequence_ranks(actor):
            yield Requirement(f"{_ACTOR}.{key}", 1, because)


def _required_by_other_settings(config: DictConfig, method: OraRLConfig) -> Iterator[Requirement]:
    actor = config.actor_rollout_ref.actor
    if config.trainer.use_v1 and config.trainer.v1.trainer_mode != "sync":
        because = "it trains on parts of a step as they arrive, and all prompts of a step are planned together"
        yield Requirement("trainer.v1.trainer_mode", "colocate_async", because)
    if not config.trainer.use_v1:
        yield Requirement("skip.rollout.enable", False, "cached rollouts may answer other prompts than the oracles")
        key = f"{_ACTOR}.{actor.strategy}.router_replay.mode"
        yield Requirement(key, "disabled", "under trainer.use_v1=false, routes are not carried to the kept rows")
    if OmegaConf.select(config, "algorithm.rollout_correction.bypass_mode"):
        yield Requirement(f"{_ROLLOUT}.calculate_log_probs", True, "bypass mode trains on the sampler's log-probs")
    rollout = config.actor_rollout_ref.rollout
    if is_correction_misled(config) and (rollout.temperature != 1 or rollout.name == "sglang"):
        because = (
            "a correction of whole sequences would take nearly all weight from the rollouts, and none from oracles"
        )
        yield Requirement(f"{_ROLLOUT}.top_p", 1.0, because)  # Raw log-probs would lack the temperature.
        yield Requirement(f"{_ROLLOUT}.top_k", -1, because)
    if actor.policy_loss.loss_mode == "bypass_mode":
        key = f"{_ACTOR}.policy_loss.rollout_correction.rollout_is_batch_normalize"
        yield Requirement(key, False, "the bypass loss would normalise each micro-batch on its own")
    if actor.strategy not in switch.FSDP_ENGINES:
        yield Requirement(f"{_ACTOR}.freeze_vision_tower", False, f"it would have no effect on {actor.strategy}")
    if method.advantages == "grpo":
        yield Requirement("algorithm.norm_adv_by_std_in_grpo", True, "advantages=grpo always divides by the spread")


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
