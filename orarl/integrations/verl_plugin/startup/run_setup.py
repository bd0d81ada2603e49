"""Works out what a verl run needs before any weights load, and which fast paths it takes, or why not.

The trainers and the doctor both start from this.
"""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from omegaconf import DictConfig, OmegaConf
from verl.trainer.ppo.utils import need_reference_policy
from verl.utils.config import omega_conf_to_dataclass

from orarl.config import PREFIX, Settings, SpeedSettings
from orarl.config.run_checks import KL_NEEDS_OLD_PASS
from orarl.integrations.verl_plugin import switch
from orarl.integrations.verl_plugin.startup.dataset_check import VerlPrompts
from orarl.integrations.verl_plugin.startup.overrides import adjust_for_model, uses_lora, why_adapter_is_random
from orarl.integrations.verl_plugin.startup.requirements import describe_step
from orarl.integrations.verl_plugin.worker.teacher import read_teacher_config
from orarl.models.passes.architectures import has_plain_head, why_not_shared, why_random
from orarl.training.imitation.schedule import default_rate
from orarl.training.objective_check import check_objective

Reasons = Iterator[str | None]  # the reasons against a fast path; None stands for a check that found none


def choose_fast_paths(config: DictConfig, settings: Settings, model: Any, teacher: Any) -> tuple[SpeedSettings, str]:
    """Tell the workers the choice; return it and its log line. `model` and `teacher` are transformers' configs."""
    candidates = {
        "skip_old_pass": _against_skipping(config, settings, model),
        "response_logits": _against_response_logits(config, model),
        "shared_prompt": _against_sharing(config, model),
    }
    states = {}
    for name, against in candidates.items():
        reason = next(filter(None, against), None) if getattr(settings.speed, name) else f"{PREFIX}.speed.{name}=false"
        states[name] = "on" if reason is None else f"off, because {reason}"
    active = settings.speed.only(*(name for name, state in states.items() if state == "on"))
    if active.response_logits and not has_plain_head(model):
        states["response_logits"] += f", but not in chunks, because {model.model_type} models may rescale their logits"
    if active.shared_prompt and teacher is not None and why_not_shared(teacher):
        states["shared_prompt"] += f", but not for the teacher, because {why_not_shared(teacher)}"
    OmegaConf.update(config.actor_rollout_ref, switch.SPEED_KEY, asdict(active), force_add=True)
    return active, f"Fast paths: {'; '.join(f'{name} is {state}' for name, state in states.items())}."


def _against_skipping(config: DictConfig, settings: Settings, model: Any) -> Reasons:
    actor = config.actor_rollout_ref.actor
    if config.algorithm.use_kl_in_reward:
        yield KL_NEEDS_OLD_PASS
    correction = config.algorithm.get("rollout_correction") or {}
    if not correction.get("bypass_mode"):
        if correction.get("rollout_is") and correction.get("rollout_is_batch_normalize"):
            yield "rollout_is_batch_normalize needs the whole batch's log-probs first"
        if correction.get("rollout_rs") and (settings.objective.opd.weight or settings.objective.anchor.weight):
            yield "the teacher's terms divide by the tokens that rollout_rs leaves"
        if correction.get("rollout_rs") and config.algorithm.adv_estimator not in ("grpo", switch.ESTIMATOR):
            yield f"{config.algorithm.adv_estimator} may read the tokens that rollout_rs leaves"
    if actor.get("calculate_sum_pi_squared"):
        yield "calculate_sum_pi_squared needs that pass"
    if actor.strategy not in switch.FSDP_ENGINES:
        yield f"the entropy would take more memory in an update of {actor.strategy}"
    yield why_random(model) or why_adapter_is_random(config.actor_rollout_ref.model)


def _against_response_logits(config: DictConfig, model: Any) -> Reasons:
    yield from _against_the_engine(config)
    if config.actor_rollout_ref.model.use_fused_kernels and not has_plain_head(model):
        yield f"verl's fused kernels make the logits of {model.model_type} models"


def _against_sharing(config: DictConfig, model: Any) -> Reasons:
    yield from _against_the_engine(config)
    loss = config.actor_rollout_ref.actor.policy_loss.loss_mode
    if loss in switch.LOSSES_BY_MICRO_BATCH:
        yield f"the {loss} loss depends on which rows share a micro-batch"
    yield why_not_shared(model) or why_adapter_is_random(config.actor_rollout_ref.model)


def _against_the_engine(config: DictConfig) -> Reasons:
    roles = config.actor_rollout_ref
    for role in (roles.actor, roles.ref) if need_reference_policy(config) else (roles.actor,):
        if role.strategy not in switch.FSDP_ENGINES:
            yield f"it is built for FSDP, and not for {role.strategy}"
        elif max(switch.sequence_ranks(role).values()) > 1:
            yield "it is not proven exact under sequence parallelism"
        elif role.fsdp_config.get("pad_to_length"):
            yield "pad_to_length asks for fixed shapes"


class Setup:
    def __init__(self, config: DictConfig, settings: Settings) -> None:
        """Raise for a wrong teacher or file of demonstrations, and fit the config to the model."""
        data, roles = config.data, config.actor_rollout_ref
        self.model = omega_conf_to_dataclass(roles.model)  # reads the tokenizer and the configs, and no weights
        teacher, teacher_prompts, self.demonstrations, objective_findings = check_objective(
            settings.objective,
            self.model,
            lambda path: read_teacher_config(path, roles.model),
            template_options=data.apply_chat_template_kwargs,
            lengths=(roles.rollout.prompt_length, roles.rollout.response_length),
            prompts_per_step=data.train_batch_size,
            seed=(data.seed or 0) if data.shuffle else None,
            temperature=roles.rollout.temperature,
        )
        architecture = self.model.hf_config
        self.changes = adjust_for_model(config, architecture)
        self.speed, self.fast_paths = choose_fast_paths(
            config, settings, architecture, teacher.config if teacher else None
        )
        batches = describe_step(config, settings, self.speed.shared_prompt)
        self.findings = [("ok", f"Batches: {batches}"), ("ok", self.fast_paths), *objective_findings]
        if settings.imitation.enable and switch.uses_oracles(config) and not settings.imitation.share:
            rate = settings.imitation.lr or default_rate(architecture, uses_lora(roles.model))
            stage = f"the oracles are imitated at a rate of {rate:.2g}, if that helps. Your own rate is for RL alone"
            self.findings.append(("ok", f"First stage: {stage}."))
        self.builder = VerlPrompts(config, settings, self.model, teacher_prompts)
