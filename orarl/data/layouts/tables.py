"""Reads tables of records, and converts those of the public data sets for which naming the fields is not enough."""

from collections.abc import Collection, Iterator
from typing import Any

from orarl.data.media import MARKER
from orarl.data.readers import read_data_set, read_records
from orarl.data.record_fields import BODY_FIELDS, PARTS_OF_A_QUESTION
from orarl.data.records import Record, Values, as_list, field_name
from orarl.data.sources import Source
from orarl.errors import OraRLError

_NOT_IN_A_PROMPT = (*BODY_FIELDS, "system", *PARTS_OF_A_QUESTION)


def read_table(source: Source, columns: Collection[str]) -> Iterator[Record]:
    """Yield the records, also where JSON wraps them in one object, as in {"version": 1, "data": [...]}."""
    is_file = source.input.is_file()
    for record in read_records(source.input, columns) if is_file else read_data_set(source.input, source.subset):
        wrapped = []
        if record.line == 1 and isinstance(record.value, dict) and not set(map(field_name, record.value)) & {*columns}:
            wrapped = [name for name, value in record.value.items() if _lists_objects(value)]
        if len(wrapped) == 1:
            for number, item in enumerate(record.value[wrapped[0]], 1):
                yield Record(1, f"item {number} of `{wrapped[0]}`", item)
        else:
            yield record


def video_r1(values: Values) -> Values:
    """Give each kind of question the task that scores as Video-R1 does: a count exactly, an estimate by its error."""
    task = {"numerical": "math", "regression": "spatial_intelligence"}.get(str(values.get("problem_type")).lower())
    return _present(task=task) | values


def next_qa(values: Values) -> Values:
    return values | {"options": [f"{letter}. {values.get(f'a{n}', '')}" for n, letter in enumerate("ABCDE")]}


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


def _present(**fields: Any) -> Values:
    return {name: value for name, value in fields.items() if value is not None}


def _lists_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)
