"""Finds tasks by name, and calls them behind the signature of verl's reward functions."""

import json
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from orarl.errors import OraRLError, suggest
from orarl.tasks import (
    answer_formats,
    math,
    plugins,
    segmentation,
    spatial_grounding,
    spatial_intelligence,
    spatial_temporal_grounding,
    temporal_grounding,
    text,
    tracking,
    video_qa,
)
from orarl.tasks.formats import drop_open_reasoning, read_answer, read_channels
from orarl.tasks.spatial_intelligence import normalise_name
from orarl.tasks.task import Extra, Task

BUILT_IN: Mapping[str, Task] = {
    "temporal_grounding": temporal_grounding.TASK,
    "spatial_grounding": spatial_grounding.TASK,
    "tracking": tracking.TASK,
    "spatial_temporal_grounding": spatial_temporal_grounding.TASK,
    "segmentation": segmentation.TASK,
    "video_qa": video_qa.TASK,
    "spatial_intelligence": spatial_intelligence.TASK,
    "math": math.TASK,
    "multiple_choice": video_qa.MULTIPLE_CHOICE,
    "label": text.LABEL,
    "exact_match": text.EXACT_MATCH,
    "token_f1": text.TOKEN_F1,
}
TASKS: dict[str, Task] = dict(BUILT_IN)
FAMILY_FIELDS = ("task", "task_name", "problem_type", "task_source", "scoring_family", "question_type")
# Under this key of extra_info, a prepared sample keeps as JSON what has no column: its format of answer and its labels
# or, for a user's task, its ground truth and other fields.
RECORD = "record"
score_calls = 0  # how often `compute_score` has run, which shows whether a user's reward function calls it

_ALIASES = {normalise_name(name): name for name, task in BUILT_IN.items() if task.needs_media or task is math.TASK}
_ALIASES |= {alias: name for name, task in BUILT_IN.items() for alias in task.aliases}


def register_task(
    name: str,
    *,
    score: Callable[[str, Any], float],
    oracle: Callable[[Any], str],
    parse: Callable[[Any, Mapping[str, Any]], Any] | None = None,
    instruction: str = "",
) -> None:
    """Handle samples whose `data_source` is `name`, replacing any earlier task of that name.

    Args:
        name: the samples' `data_source`.
        score: takes a response and the annotation, and returns a score in [0, 1].
        oracle: takes the annotation, and returns the response that earns the full score.
        parse: takes the ground truth and extra_info, and returns the annotation or raises ValueError for an unusable
            one. By default the ground truth is the annotation.
        instruction: what `orarl data prepare` adds to each question, to say how to answer.
    """
    if not isinstance(name, str) or not name:
        raise OraRLError(f"A task's name must be the data_source of its rows, not {name!r}.")
    parse = (lambda ground_truth, extra_info: ground_truth) if parse is None else parse
    task = Task(parse, score, oracle, lambda annotation: instruction)
    for role in ("parse", "score", "oracle"):
        if not callable(getattr(task, role)):
            raise OraRLError(f"{role} of task {name!r} must be a function, not {getattr(task, role)!r}.")
    if not isinstance(instruction, str):
        raise OraRLError(f"instruction of task {name!r} must be text, not {instruction!r}.")
    plugins.load(TASKS)  # The plugins load first, so that this task replaces theirs.
    TASKS[name] = task


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: Any,
    extra_info: Mapping[str, Any] | None = None,
    *,
    close_loopholes: bool = True,
    starts_in_think_block: bool | None = None,
    **_: Any,
) -> dict[str, float]:
    """Score a response. An unusable annotation scores 0, with a warning and `annotation_ok` at 0.

    Args:
        close_loopholes: false selects the published formulas, of which two pay for answers that ignore the media.
        starts_in_think_block: the chat template ends each prompt with <think>, so a response without </think> has
            no answer. By default, a run and the commands find that out from the model.
    """
    global score_calls
    score_calls += 1
    task = _find(data_source, extra_info or {})
    try:
        annotation = read_truth(task, ground_truth, extra_info or {}, data_source)
    except ValueError as error:
        warnings.warn(f"Every response scores 0 on an unusable {data_source} annotation: {error}", stacklevel=2)
        return {"score": 0.0, "annotation_ok": 0.0}
    if task.store is not None:  # A user's task decides for itself what a think block means.
        solution_str = drop_open_reasoning(read_channels(solution_str), starts_in_think_block)
        solution_str = read_response(task, solution_str, extra_info or {})
    return {"score": float(task.choose_score(close_loopholes)(solution_str, annotation)), "annotation_ok": 1.0}


def oracle_text(data_source: str, ground_truth: Any, extra_info: Mapping[str, Any] | None = None) -> str:
    """Write the annotation as a response. An unusable annotation has no oracle, and gives the empty string."""
    task = _find(data_source, extra_info or {})
    try:
        annotation = read_truth(task, ground_truth, extra_info or {}, data_source)
    except ValueError as error:
        warnings.warn(f"An unusable {data_source} annotation has no oracle: {error}", stacklevel=2)
        return ""
    return write_oracle(task, annotation, extra_info or {})


def write_oracle(task: Task, annotation: Any, extra_info: Extra) -> str:
    """Return the task's oracle, in any format of answer that the sample has."""
    oracle = task.oracle(annotation)
    if (answer_format := find_answer_format(task, extra_info)) is None:
        return oracle
    answer = annotation.answer if task is math.TASK else read_answer(oracle) or oracle
    return answer_formats.write(answer_format, oracle, answer)


def read_response(task: Task, response: str, extra_info: Extra) -> str:
    """Return a response in the form that the task reads, if the sample has a format of answer."""
    answer_format = find_answer_format(task, extra_info)
    return response if answer_format is None else answer_formats.read(answer_format, response)


def find_answer_format(task: Task, extra_info: Extra) -> str | None:
    return None if task.store is None else _read_record(extra_info).get(answer_formats.KEY)


def read_truth(task: Task, ground_truth: Any, extra_info: Extra, name: Any) -> Any:
    """Return the annotation, or raise ValueError if it is unusable. `name` is the sample's task or its subtype."""
    if task is spatial_intelligence.TASK:
        extra_info = {**extra_info, "data_source": name}
    if fields := _read_record(extra_info):
        ground_truth, extra_info = fields.pop("ground_truth", ground_truth), {**extra_info, **fields}
    try:
        return task.parse(ground_truth, extra_info)
    except RecursionError:
        raise OraRLError("it is nested too deeply") from None


def find_family(name: Any, fields: Extra) -> str | None:
    """Return the task that `name` means, or else the first task that one of a sample's `fields` names."""
    plugins.load(TASKS)
    for value in (name, *map(fields.get, FAMILY_FIELDS)):
        if isinstance(value, str):
            family = value if value in TASKS else _ALIASES.get(normalise_name(value))
            if family is not None:
                return family
    return None


def users_tasks() -> dict[str, Task]:
    return {name: task for name, task in TASKS.items() if task is not BUILT_IN.get(name)}


def _read_record(extra_info: Extra) -> dict[str, Any]:
    return json.loads(record) if "orarl_format" in extra_info and (record := extra_info.get(RECORD)) else {}


def _find(data_source: str, extra_info: Extra) -> Task:
    family = find_family(data_source, extra_info)
    if family is None:
        raise OraRLError(
            f"No task is named {str(data_source)!r}. {suggest(str(data_source), TASKS)} "
            "Add your own with orarl.register_task."
        )
    return TASKS[family]
