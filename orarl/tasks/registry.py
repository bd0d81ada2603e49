"""Tasks by name, behind the signature of verl's reward functions."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from orarl.errors import OraRLError, suggest
from orarl.tasks import temporal_grounding
from orarl.tasks.task import Task

TASKS: dict[str, Task] = {"temporal_grounding": temporal_grounding.TASK}


def register_task(
    name: str,
    *,
    score: Callable[[str, Any], float],
    oracle: Callable[[Any], str],
    parse: Callable[[Any, Mapping[str, Any]], Any] | None = None,
) -> None:
    """Handle rows whose `data_source` is `name` in this process, replacing any earlier task of that name.

    Args:
        name: the rows' `data_source`.
        score: (response, annotation) to a reward in [0, 1].
        oracle: annotation to the response that earns the full reward.
        parse: (ground truth, extra_info) to the annotation, raising ValueError for an unusable one.
            By default the ground truth is the annotation.
    """
    if not isinstance(name, str) or not name:
        raise OraRLError(f"A task's name must be the data_source of its rows, not {name!r}.")
    task = Task((lambda ground_truth, extra_info: ground_truth) if parse is None else parse, score, oracle)
    for role in ("parse", "score", "oracle"):
        if not callable(getattr(task, role)):
            raise OraRLError(f"{role} of task {name!r} must be a function, not {getattr(task, role)!r}.")
    TASKS[name] = task


def compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: Mapping[str, Any] | None = None, **_: Any
) -> dict[str, float]:
    """Score a response. An unusable annotation scores 0, with a warning and `annotation_ok` at 0."""
    task = _find(data_source)
    try:
        annotation = task.parse(ground_truth, extra_info or {})
    except ValueError as error:
        warnings.warn(f"Every response scores 0 on an unusable {data_source} annotation: {error}", stacklevel=2)
        return {"score": 0.0, "annotation_ok": 0.0}
    return {"score": float(task.score(solution_str, annotation)), "annotation_ok": 1.0}


def oracle_text(data_source: str, ground_truth: Any, extra_info: Mapping[str, Any] | None = None) -> str:
    """The annotation written as a response. An unusable one has no oracle, and gives the empty string."""
    task = _find(data_source)
    try:
        annotation = task.parse(ground_truth, extra_info or {})
    except ValueError as error:
        warnings.warn(f"An unusable {data_source} annotation has no oracle: {error}", stacklevel=2)
        return ""
    return task.oracle(annotation)


def _find(data_source: str) -> Task:
    if data_source not in TASKS:
        raise OraRLError(
            f"No task is named {str(data_source)!r}. {suggest(str(data_source), TASKS)} "
            "Add your own with orarl.register_task."
        )
    return TASKS[data_source]
