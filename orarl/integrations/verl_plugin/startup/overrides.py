"""Changes verl's config, for the whole run or for one call of a stock method, and reads what it says of LoRA."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from orarl.config import Settings
from orarl.errors import OraRLError
from orarl.integrations.verl_plugin import switch
from orarl.models.passes.architectures import QWEN3_5, find_logit_changes, find_window, is_recurrent

_HEAD = "lm_head"
_RECURRENT_WITH_BORDERS = QWEN3_5  # verl tells their recurrent layers where each packed row ends.


def uses_lora(model: DictConfig) -> bool:
    return bool(model.lora_rank > 0 or model.lora.rank > 0 or model.lora_adapter_path)


def describe_adapter(model: DictConfig) -> dict[str, Any] | None:
    """Return the arguments of peft's `LoraConfig` with which verl builds the adapter, where they are known."""
    if model.lora_adapter_path:
        return _read_saved_config(model)
    values: Any = OmegaConf.to_container(model, resolve=True)
    names = "lora_alpha", "target_modules", "target_parameters", "exclude_modules"
    return {"r": model.lora_rank, **{name: values.get(name) for name in names}} if model.lora_rank else None


def why_adapter_is_random(model: DictConfig) -> str | None:
    """Return why the adapter may use dropout, or None. verl's own adapters have none, but a saved one may."""
    if not model.get("lora_adapter_path"):
        return None
    saved = _read_saved_config(model)
    if saved is None:
        return "the adapter may train with dropout, and its config is not on this node"
    return f"the adapter trains with lora_dropout={saved['lora_dropout']}" if saved.get("lora_dropout") else None


def _adapts_last_layer(model: DictConfig) -> bool:
    """Return whether the adapter covers the head. peft reads a list as names of layers, and a string as a pattern."""
    if not model.lora_rank:
        return False
    saved = _read_saved_config(model) if model.get("lora_adapter_path") else None
    targets = (saved or model).get("target_modules") or ()
    return bool(re.fullmatch(targets, _HEAD)) if isinstance(targets, str) else _HEAD in targets


def _read_saved_config(model: DictConfig) -> dict[str, Any] | None:
    try:
        return dict(json.loads(Path(model.lora_adapter_path, "adapter_config.json").read_bytes()))
    except (OSError, ValueError):
        return None


def adjust_config(config: DictConfig) -> list[str]:
    """Set what the method needs and the user left open, before any worker copies the config. Describe each change."""
    actor, rollout = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout
    changes = []

    def change(key: str, value: Any, because: str) -> None:
        OmegaConf.update(config.actor_rollout_ref, key, value)
        changes.append(f"actor_rollout_ref.{key}={value}, because {because}.")

    if actor.loss_agg_mode == "seq-mean-token-sum-norm" and actor.loss_scale_factor is None:
        change("actor.loss_scale_factor", rollout.response_length, "the loss would depend on each micro-batch's width")
    if actor.freeze_vision_tower and actor.strategy == "fsdp" and not actor.fsdp_config.use_orig_params:
        change("actor.fsdp_config.use_orig_params", True, "FSDP cannot otherwise freeze a part of a model")
    if is_correction_misled(config):
        change("rollout.logprobs_mode", "raw_logprobs", "top_p or top_k would make every long rollout look off-policy")
    if not config.trainer.use_v1:
        prompts = config.data.get("gen_batch_size") or config.data.train_batch_size
        if prompts % rollout.agent.num_workers:  # a group's sessions share their prompt, so they run on one worker
            workers = max(count for count in range(1, rollout.agent.num_workers) if prompts % count == 0)
            change("rollout.agent.num_workers", workers, f"RayPPOTrainer needs it to divide a step's {prompts} prompts")
    loss = config.distillation.distillation_loss
    if switch.uses_oracles(config) and config.distillation.enabled and not loss.use_task_rewards:
        config.distillation.distillation_loss.use_task_rewards = True
        changes.append(
            "distillation.distillation_loss.use_task_rewards=True, because only that loss trains on oracles."
        )
    return changes


def is_correction_misled(config: DictConfig) -> bool:
    """Return whether whole sequences are weighed by log-probs that the sampler renormalised after top_p or top_k.

    Each token then loses a few percent, and a long rollout nearly all of its weight beside the oracle's 1.
    """
    rollout, correction = config.actor_rollout_ref.rollout, config.algorithm.get("rollout_correction") or {}
    is_whole = correction.get("rollout_is") == "sequence" or "seq_" in str(correction.get("rollout_rs"))
    is_cut = rollout.top_p < 1 or rollout.top_k > 0
    return switch.uses_oracles(config) and is_whole and is_cut and rollout.logprobs_mode != "raw_logprobs"


def has_own_reward(config: DictConfig) -> bool:
    """Return whether the user's reward function or a reward model takes the place of verl's default function."""
    return bool(config.reward.custom_reward_function.path or config.reward.reward_model.enable)


def adjust_for_objective(config: DictConfig, settings: Settings) -> list[str]:
    """Tell the workers of the teacher, prepare the reference, and make rewards optional. Describe each change."""
    objective = settings.objective
    roles, teacher = config.actor_rollout_ref, objective.teacher
    changes = _shard_reference_alike(config) if settings.replaces_reference else []
    if objective.loads_teacher:
        temperature = teacher.temperature or max(roles.rollout.temperature, switch.LOWEST_TEMPERATURE)
        values = {"path": teacher.path, "temperature": temperature, "offload": teacher.offload}
        OmegaConf.update(roles, switch.TEACHER_KEY, values, force_add=True)

    manager = config.reward.reward_manager
    has_stock_manager = manager.source == "register" and manager.name == "naive"
    if objective.opd.task_weight or switch.uses_oracles(config) or has_own_reward(config) or not has_stock_manager:
        return changes
    manager.source = "importlib"
    manager.name = "OptionalReward"
    manager.module.path = "pkg://orarl.integrations.verl_plugin.optional_reward"
    change = "rewards for the metrics only, because opd.task_weight is 0. A sample that verl cannot score gets 0."
    return [*changes, change]


def _shard_reference_alike(config: DictConfig) -> list[str]:
    """The reference takes over the imitated weights shard by shard, with no traffic between the ranks."""
    from verl.trainer.ppo.utils import need_reference_policy

    actor, reference, changes = config.actor_rollout_ref.actor, config.actor_rollout_ref.ref, []
    if need_reference_policy(config) and actor.strategy in switch.FSDP_ENGINES:
        OmegaConf.update(config.actor_rollout_ref, switch.KL_KEY, True, force_add=True)
        for key in ("strategy", *(f"fsdp_config.{name}" for name in ("fsdp_size", "use_orig_params", "wrap_policy"))):
            if (value := OmegaConf.select(actor, key)) != OmegaConf.select(reference, key):
                OmegaConf.update(reference, key, value, merge=False, force_add=True)
                changes.append(
                    f"actor_rollout_ref.ref.{key}={value}, because it takes over the imitated actor's shards."
                )
    return changes


def adjust_for_model(config: DictConfig, architecture: Any) -> list[str]:
    """Change the settings under which verl's FSDP engine would silently give this model a wrong gradient.

    Describe each change. `architecture` is the model's config in transformers.
    """
    roles = config.actor_rollout_ref
    kind = architecture.model_type
    reasons = {}
    if kind == "gemma3" and (installed := version("transformers")).startswith("5.5."):
        raise OraRLError(
            f"transformers {installed} trains Gemma 3 only with token types, which verl does not give it. "
            "Run: pip install transformers==5.9.0"
        )
    if roles.actor.strategy not in switch.FSDP_ENGINES:
        return []
    if _adapts_last_layer(roles.model):
        reasons["use_fused_kernels"] = "they would leave out the adapter on the last layer"
    if find_logit_changes(architecture) != (1, None):
        reasons["use_fused_kernels"] = f"they would leave out the scale or the cap on the logits of {kind} models"
    if is_recurrent(architecture):
        _refuse_split_sequences(config, kind)
        if kind not in _RECURRENT_WITH_BORDERS:
            reasons["use_remove_padding"] = f"the recurrent layers of {kind} models would carry one row into the next"
    changed = [name for name in reasons if roles.model[name]]
    roles.model.update(dict.fromkeys(changed, False))
    changes = [f"actor_rollout_ref.model.{name}=False, because {reasons[name]}." for name in changed]
    saves_views = is_recurrent(architecture) or find_window(architecture)
    if saves_views and roles.model.enable_activation_offload and not roles.model.enable_gradient_checkpointing:
        config.actor_rollout_ref.model.enable_gradient_checkpointing = True
        changes.append(
            "actor_rollout_ref.model.enable_gradient_checkpointing=True, because activation offload alone would mix "
            f"up the views of one tensor that the layers of {kind} models save."
        )
    return changes


def _refuse_split_sequences(config: DictConfig, kind: str) -> None:
    if kind in _RECURRENT_WITH_BORDERS and config.trainer.device != "cpu":
        return
    where = " on a CPU" if kind in _RECURRENT_WITH_BORDERS else ""
    for role in ("actor", "ref"):
        for key, ranks in switch.sequence_ranks(config.actor_rollout_ref[role]).items():
            if ranks > 1:
                raise OraRLError(
                    f"The recurrent layers of {kind} models cannot hand their state from rank to rank{where}. "
                    f"Set actor_rollout_ref.{role}.{key}=1."
                )


@contextlib.contextmanager
def overridden(config: DictConfig, values: Mapping[str, Any]) -> Iterator[None]:
    """Change the config inside a `with` block. The workers have their own copies, and see no change."""
    before = {key: OmegaConf.select(config, key) for key in values}
    try:
        for key, value in values.items():
            OmegaConf.update(config, key, value)
        yield
    finally:
        for key, value in before.items():
            OmegaConf.update(config, key, value)
