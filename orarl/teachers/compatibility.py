"""Checks that a teacher suits the student, before any weights load."""

import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from orarl.config import PREFIX, Objective
from orarl.config.objective import TeacherSettings
from orarl.errors import OraRLError
from orarl.teachers.served import SPARE_TOKENS, ServedTeachers
from orarl.teachers.teacher_prompt import TeacherPrompts
from orarl.teachers.translation import Translator
from orarl.teachers.vocabulary import OtherTokens, TokenMap, compare_vocabularies

logger = logging.getLogger(__name__)

_IMAGE_SETTINGS = ("patch_size", "merge_size", "temporal_patch_size", "image_mean", "image_std")

Finding = tuple[str, str]  # `ok` or `warn`, and a sentence


@dataclass(frozen=True)
class CheckedTeacher:
    prompts: TeacherPrompts
    tokens: TokenMap
    translator: Translator | None  # None if the teacher has the student's tokens
    config: Any  # the teacher's transformers config
    findings: list[Finding]


def match_tokens(student: Any, teacher: Any, template_options: Mapping[str, Any]) -> tuple[TokenMap, Translator | None]:
    """Return how the teacher reads the student's rows: by their ids if it can, and otherwise by their text."""
    try:
        return compare_vocabularies(student, teacher), None
    except OtherTokens:
        translator = Translator(student, teacher, template_options, _find_context(teacher))
        return TokenMap.of_its_own(teacher.hf_config), translator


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
    if exact := [key for key in objective.teacher_weights if key != "opd.weight"]:
        try:
            compare_vocabularies(student, teacher)
        except OtherTokens as difference:
            raise OraRLError(
                f"{PREFIX}.{exact[0]} compares the two models token by token, which needs one vocabulary. {difference} "
                f"Set that weight to 0, and distil with {PREFIX}.opd.weight, which takes any tokenizer."
            ) from None
    (tokens, translator), context = match_tokens(student, teacher, template_options), _find_context(teacher)
    if context < sum(lengths):
        raise OraRLError(
            f"The teacher reads {context} tokens, but data.max_prompt_length + data.max_response_length = "
            f"{sum(lengths)}. Lower one of them."
        )
    room, reads_media = context - lengths[1], translator is None and _reads_media(teacher, student)
    prompts = TeacherPrompts(settings.template, student.tokenizer, template_options, room, reads_media, lengths[0])
    prompts.translator = translator
    terms = ", ".join(f"{key}={weight:g}" for key, weight in objective.teacher_weights.items())
    findings = [("ok", f"Teacher: {settings.path} {_describe_tokens(translator)}, and serves {terms}.")]
    findings += [("warn", f"Teacher: {note}") for note in tokens.notes]
    return CheckedTeacher(prompts, tokens, translator, teacher.hf_config, findings)


def check_served_teachers(
    settings: TeacherSettings, student: Any, template_options: Mapping[str, Any], lengths: tuple[int, int]
) -> tuple[ServedTeachers, float, list[Finding]]:
    """Raise if a server cannot read the student's rows. Also return the tokens that all of them leave for a prompt."""
    served, findings = ServedTeachers(settings, student, template_options), []
    for source, teacher in served.by_source.items():
        if teacher.context < sum(lengths) + SPARE_TOKENS:
            raise OraRLError(
                f"The teacher at {teacher.url} reads {teacher.context} tokens, but needs data.max_prompt_length + "
                f"data.max_response_length + {SPARE_TOKENS} = {sum(lengths) + SPARE_TOKENS}. Lower one of them, or "
                "serve a longer context."
            )
        others = "the other data sources" if settings.by_source else "all data"
        what = f"{teacher.model} at {teacher.url} {_describe_tokens(teacher.translator)}"
        findings.append(("ok", f"Teacher: {what}, and serves OPD on {source or others}."))
    return served, min(teacher.context for teacher in served.by_source.values()) - lengths[1] - SPARE_TOKENS, findings


def _find_context(teacher: Any) -> float:
    return getattr(teacher.hf_config.get_text_config(), "max_position_embeddings", None) or float("inf")


def _describe_tokens(translator: Translator | None) -> str:
    if translator is None:
        return "has the student's tokens"
    template = "its own chat template" if translator.has_template else "the student's chat template, as it has none"
    return f"has another tokenizer, reads the text in {template}"


def log_findings(findings: Iterable[Finding]) -> None:
    for verdict, text in findings:
        logger.log(logging.INFO if verdict == "ok" else logging.WARNING, "orarl: %s", text)


def _reads_media(teacher: Any, student: Any) -> bool:
    """Return whether the teacher can take images and video as the student's processor prepared them."""
    processors = [getattr(model.processor, "image_processor", None) for model in (teacher, student)]
    theirs, ours = ([getattr(processor, name, None) for name in _IMAGE_SETTINGS] for processor in processors)
    return theirs == ours and any(hasattr(teacher.hf_config, f"{kind}_config") for kind in ("vision", "audio"))
