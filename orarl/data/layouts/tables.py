"""Reads tables of records, and renames the columns of the public data sets that come as tables."""

from collections.abc import Iterator
from typing import Any

from orarl.data.media import MARKER
from orarl.data.readers import read_records
from orarl.data.record_fields import ANSWER_FIELDS, BODY_FIELDS, QUESTION_FIELDS
from orarl.data.records import Record, Values, as_list, field_name
from orarl.data.sources import Source
from orarl.errors import OraRLError, excerpt
from orarl.tasks.numbers import read_number

_NOT_IN_A_PROMPT = (*BODY_FIELDS, "system", "hint", "table", "input", "instruction")
_NEXT_QA_LETTERS = "ABCDE"  # of the columns a0 to a4


def read(source: Source) -> Iterator[Record]:
    """Yield the file's records, also where JSON wraps them in one object, as in {"version": 1, "data": [...]}."""
    columns = list_header(source)
    for record in read_records(source.input, columns):
        wrapped = []
        if record.line == 1 and isinstance(record.value, dict) and not set(map(field_name, record.value)) & {*columns}:
            wrapped = [name for name, value in record.value.items() if _lists_objects(value)]
        if len(wrapped) == 1:
            for number, item in enumerate(record.value[wrapped[0]], 1):
                yield Record(1, f"item {number} of `{wrapped[0]}`", item)
        else:
            yield record


def list_header(source: Source) -> tuple[str, ...]:
    """Return the columns by which a table's header is known."""
    return (*QUESTION_FIELDS, *ANSWER_FIELDS, "sentence", *map(field_name, source.field.values()))


def time_r1(values: Values) -> Values:
    return _with_our_names(values, question="sentence", answer="timestamp", video_second="duration", problem_id="qid")


def video_r1(values: Values) -> Values:
    """Give each kind of question the task that scores as Video-R1 does: a count exactly, an estimate by its error."""
    task = {"numerical": "math", "regression": "spatial_intelligence"}.get(str(values.get("problem_type")).lower())
    return _present(task=task) | values


def qvhighlights(values: Values) -> Values:
    return _with_our_names(values, video="vid", answer="relevant_windows", video_second="duration", problem_id="qid")


def next_qa(values: Values) -> Values:
    answer = None
    if "answer" in values:
        if (index := read_number(values["answer"])) not in range(len(_NEXT_QA_LETTERS)):
            raise OraRLError(f"its answer {excerpt(values['answer'])} is not an option's number, from 0 to 4")
        answer = _NEXT_QA_LETTERS[int(index)]
    options = [f"{letter}. {values.get(f'a{number}', '')}" for number, letter in enumerate(_NEXT_QA_LETTERS)]
    return values | _present(options=options, answer=answer, problem_id=values.get("qid"))


def vsi_bench(values: Values) -> Values:
    if "scene_name" not in values or "dataset" not in values:
        raise OraRLError("it has no `dataset` or no `scene_name`")
    return values | _present(video=f"{values['dataset']}/{values['scene_name']}", problem_id=values.get("id"))


def verl(values: Values) -> Values:
    extra_info, reward_model = values.get("extra_info") or {}, values.get("reward_model")
    if not (isinstance(extra_info, dict) and isinstance(reward_model, dict)):
        raise OraRLError("its `reward_model` or its `extra_info` is not an object")
    source, question = values.get("data_source"), extra_info.get("question")
    if question is not None:  # Unlike the prompt, it lacks the instruction of another reward function.
        *earlier, last = as_list(values.get("prompt")) or [None]
        prompt = str(last.get("content") if isinstance(last, dict) else "")
        before = prompt[: max(prompt.find(str(question)), 0)]  # Any text before the question belongs to it.
        content = f"{before}{question}" if MARKER.sub("", before).strip() else question
        question = [*earlier, {"role": "user", "content": content}]
    renamed = _present(
        problem=question,
        answer=reward_model.get("ground_truth"),
        solution=extra_info.get("solution") or extra_info.get("answer"),
        task="math" if source == "openai/gsm8k" else source,
    )
    # The prompt is whole, so no field of `extra_info` may add to it.
    extras = {f"extra_info.{name}" if name in _NOT_IN_A_PROMPT else name: value for name, value in extra_info.items()}
    return _present(**extras) | values | renamed


def _with_our_names(values: Values, **names: str) -> Values:
    return values | {ours: values[theirs] for ours, theirs in names.items() if theirs in values}


def _present(**fields: Any) -> Values:
    return {name: value for name, value in fields.items() if value is not None}


def _lists_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)
