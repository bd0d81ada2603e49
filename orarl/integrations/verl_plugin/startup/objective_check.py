"""Checks the teacher and reads the demonstrations of a verl run, without reading any weights."""

from typing import Any, NamedTuple

from omegaconf import DictConfig

from orarl.config import Objective
from orarl.integrations.verl_plugin.worker.teacher_model import read_teacher_config
from orarl.teachers.compatibility import Finding, check_teacher, find_idle_teacher
from orarl.teachers.teacher_prompt import TeacherPrompts
from orarl.training.demonstration_stream import DemonstrationStream, Encoder


class CheckedObjective(NamedTuple):
    teacher_prompts: TeacherPrompts | None
    teacher_config: Any  # the teacher's transformers config, or None
    demonstrations: DemonstrationStream
    findings: list[Finding]


def check_objective(config: DictConfig, objective: Objective, student: Any) -> CheckedObjective:
    """Raise for a wrong teacher or file. `student` is verl's config of the model."""
    data, rollout = config.data, config.actor_rollout_ref.rollout
    lengths = rollout.prompt_length, rollout.response_length
    prompts, teacher_config, findings = None, None, find_idle_teacher(objective)
    if objective.teacher_weights:
        teacher = read_teacher_config(str(objective.teacher.path), config.actor_rollout_ref.model)
        checked = check_teacher(objective, student, teacher, data.apply_chat_template_kwargs, lengths)
        prompts, teacher_config, findings = checked.prompts, checked.config, checked.findings
    encoder = Encoder(student, data.apply_chat_template_kwargs, sum(lengths))
    seed = (data.seed or 0) if data.shuffle else None
    demonstrations = DemonstrationStream(objective.offline, encoder, data.train_batch_size, seed)
    return CheckedObjective(prompts, teacher_config, demonstrations, findings + demonstrations.describe())
