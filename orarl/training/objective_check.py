"""Checks the teacher and reads the demonstrations of a run, without reading any weights."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from orarl.config import PREFIX, Objective
from orarl.models.turns import options_of_model
from orarl.teachers.compatibility import CheckedTeacher, Finding, check_teacher
from orarl.training.demonstration_stream import DemonstrationStream, Encoder


class CheckedObjective(NamedTuple):
    teacher: CheckedTeacher | None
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
) -> CheckedObjective:
    """Raise for a wrong teacher or file. `lengths` limit a prompt and a response, and a `seed` of None keeps order."""
    template_options = options_of_model(student, template_options)
    teacher = None
    findings: list[Finding] = []
    if objective.teacher_weights:
        teacher = check_teacher(
            objective, student, read_teacher(str(objective.teacher.path)), template_options, lengths
        )
        findings += teacher.findings
    elif objective.teacher.path is not None:
        findings.append(("warn", f"Teacher: not loaded, as no term needs it. Set {PREFIX}.opd.weight or another."))
    encoder = Encoder(student, template_options, sum(lengths))
    demonstrations = DemonstrationStream(objective.offline, encoder, prompts_per_step, seed)
    return CheckedObjective(teacher, demonstrations, findings + demonstrations.describe())
