"""Works out what a verl run needs before any weights load. The trainers and the doctor both start from this."""

from omegaconf import DictConfig
from verl.utils.config import omega_conf_to_dataclass

from orarl.config import Settings
from orarl.integrations.verl_plugin import switch
from orarl.integrations.verl_plugin.startup.batch_sizes import describe_step
from orarl.integrations.verl_plugin.startup.dataset_check import VerlPrompts
from orarl.integrations.verl_plugin.startup.fast_paths import choose_fast_paths
from orarl.integrations.verl_plugin.startup.lora import uses_lora
from orarl.integrations.verl_plugin.startup.overrides import adjust_for_model
from orarl.integrations.verl_plugin.worker.teacher import read_teacher_config
from orarl.training.imitation.schedule import default_rate
from orarl.training.objective_check import check_objective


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
