"""Checks that a teacher suits the student, before any weights load."""

import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from orarl.config import Objective
from orarl.config.objective import TeacherSettings
from orarl.errors import OraRLError
from orarl.models.turns import find_turn_end
from orarl.teachers.served import ServedTeachers
from orarl.teachers.teacher_prompt import TeacherPrompts
from orarl.teachers.vocabulary import TokenMap, compare_vocabularies

logger = logging.getLogger(__name__)

_IMAGE_SETTINGS = ("patch_size", "merge_size", "temporal_patch_size", "image_mean", "image_std")

Finding = tuple[str, str]  # `ok` or `warn`, and a sentence


@dataclass(frozen=True)
class CheckedTeacher:
    prompts: TeacherPrompts
    tokens: TokenMap
    config: Any  # the teacher's transformers config
    findings: list[Finding]


def check_teacher(
    objective: Objective, student: Any, teacher: Any, template_options: Mapping[str, Any], lengths: tuple[int, int]
) -> CheckedTeacher:
    """Raise if the teacher cannot read the student's rows. `lengths` are the limits of a prompt and of a response.

    Each model has a `tokenizer`, a `processor`, a `generation_config` and an `hf_config`.
    """
    settings = objective.teacher
    if os.path.isdir(os.path.join(str(settings.path), "lora_adapter")):
        raise OraRLError(
            f"The teacher {settings.path} is the model from before its training, because verl's merger has left the "
            "adapter in a subfolder. Give the checkpoint to `orarl export`."
        )
    tokens = compare_vocabularies(student, teacher)
    context = getattr(teacher.hf_config.get_text_config(), "max_position_embeddings", None) or float("inf")
    if context < sum(lengths):
        raise OraRLError(
            f"The teacher reads {context} tokens, but data.max_prompt_length + data.max_response_length = "
            f"{sum(lengths)}. Lower one of them."
        )
    room, reads_media = context - lengths[1], _reads_media(teacher, student)
    prompts = TeacherPrompts(settings.template, student.tokenizer, template_options, room, reads_media, lengths[0])
    terms = ", ".join(f"{key}={weight:g}" for key, weight in objective.teacher_weights.items())
    findings = [("ok", f"Teacher: {settings.path} has the student's tokens, and serves {terms}.")]
    findings += [("warn", f"Teacher: {note}") for note in tokens.notes]
    return CheckedTeacher(prompts, tokens, teacher.hf_config, findings)


def check_served_teachers(
    settings: TeacherSettings, student: Any, template_options: Mapping[str, Any], lengths: tuple[int, int]
) -> tuple[ServedTeachers, float, list[Finding]]:
    """Raise if a server cannot read the student's rows. Also return the tokens that all of them leave for a prompt."""
    turn_end = find_turn_end(student.tokenizer, student.generation_config, template_options).token_id
    served, findings = ServedTeachers(settings, student.tokenizer, turn_end), []
    for source, teacher in served.by_source.items():
        if teacher.context <= sum(lengths):  # It must also have room for the token that it adds.
            raise OraRLError(
                f"The teacher at {teacher.url} reads {teacher.context} tokens, but needs data.max_prompt_length + "
                f"data.max_response_length + 1 = {sum(lengths) + 1}. Lower one of them, or serve a longer context."
            )
        others = "the other data sources" if settings.by_source else "all data"
        what = f"{teacher.model} at {teacher.url} has the student's tokens, and serves OPD on {source or others}"
        findings.append(("ok", f"Teacher: {what}."))
    return served, min(teacher.context for teacher in served.by_source.values()) - lengths[1] - 1, findings


def log_findings(findings: Iterable[Finding]) -> None:
    for verdict, text in findings:
        logger.log(logging.INFO if verdict == "ok" else logging.WARNING, "orarl: %s", text)


def _reads_media(teacher: Any, student: Any) -> bool:
    """Return whether the teacher can take images and video as the student's processor prepared them."""
    processors = [getattr(model.processor, "image_processor", None) for model in (teacher, student)]
    theirs, ours = ([getattr(processor, name, None) for name in _IMAGE_SETTINGS] for processor in processors)
    return theirs == ours and any(hasattr(teacher.hf_config, f"{kind}_config") for kind in ("vision", "audio"))
