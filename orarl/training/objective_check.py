"""Checks the teacher and reads the demonstrations of a run, without reading any weights."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from orarl.config import PREFIX, Objective
from orarl.errors import OraRLError
from orarl.models.turns import options_of_model
from orarl.teachers.compatibility import CheckedTeacher, Finding, check_served_teachers, check_teacher
from orarl.teachers.teacher_prompt import TeacherPrompts
from orarl.training.demonstration_stream import DemonstrationStream, Encoder


class CheckedObjective(NamedTuple):
    teacher: CheckedTeacher | None  # the one that the training ranks load
    teacher_prompts: TeacherPrompts | None  # None if the run has no teacher of any kind
    demonstrations: DemonstrationStream
    findings: list[Finding]


def check_objective(
    objective: Objective,
    student: Any,
    read_teacher: Callable[[str], Any],
    *,
    template_options: Mapping[str, Any],
    lengths: tuple[int, int],
    prompts_per_step: int,
    seed: int | None,
    temperature: float,
) -> CheckedObjective:
    """Raise for a wrong teacher or file. `lengths` limit a prompt and a response, and a `seed` of None keeps order.

    `temperature` is the student's.
    """
    template_options = options_of_model(student, template_options)
    teacher, prompts, settings = None, None, objective.teacher
    findings: list[Finding] = []
    if objective.loads_teacher:
        teacher = check_teacher(objective, student, read_teacher(str(settings.path)), template_options, lengths)
        prompts, findings = teacher.prompts, [*teacher.findings]
    elif settings.path is not None:
        why = "OPD asks the server" if objective.opd.weight else f"no term needs it. Set {PREFIX}.opd.weight or another"
        findings.append(("warn", f"Teacher: not loaded, as {why}."))

    if settings.is_served and objective.opd.weight:
        served, room, of_servers = check_served_teachers(settings, student, template_options, lengths)
        prompts = prompts or TeacherPrompts(settings.template, student.tokenizer, template_options, room, False)
        prompts = replace(prompts, max_tokens=min(prompts.max_tokens, room), served=served, has_local=bool(teacher))
        findings += of_servers
        if objective.anchor.weight and any(each.translator for each in served.by_source.values()):
            raise OraRLError(f"{PREFIX}.anchor.weight cannot stand beside a served teacher with another tokenizer.")
        if temperature != 1 and settings.temperature is None:
            note = f"a server gives its log-probs at temperature 1, and the student's are at {temperature:g}"
            findings.append(
                ("warn", f"Teacher: {note}. Sample at 1, or accept this with {PREFIX}.teacher.temperature=1.")
            )
    elif settings.is_served:
        findings.append(("warn", f"Teacher: no server is asked, as only OPD can use one. Set {PREFIX}.opd.weight."))
    encoder = Encoder(student, template_options, sum(lengths))
    demonstrations = DemonstrationStream(objective.offline, encoder, prompts_per_step, seed)
    return CheckedObjective(teacher, prompts, demonstrations, findings + demonstrations.describe())
