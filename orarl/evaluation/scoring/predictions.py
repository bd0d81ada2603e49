"""Reads predictions, which are records of `data_source`, `response`, `ground_truth` and, optionally, `extra_info`."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from orarl.data.decimal_marks import DecimalMarks, Mark
from orarl.data.readers import read_each
from orarl.data.records import Record, field_name, read_values
from orarl.data.samples import Sample
from orarl.data.schema import FORMAT_KEY, check_format
from orarl.errors import OraRLError, excerpt
from orarl.tasks.annotations import plain, read_annotation
from orarl.tasks.registry import find_family

FORMAT = 1
IN_THINK_BLOCK = "starts_in_think_block"  # an optional field, which is true if the prompt ended with <think>
QUESTION = "question_number"  # an optional field, which several responses to one question have in common
_COLUMNS = ("data_source", "response", "ground_truth")


class Prediction(NamedTuple):
    where: str
    sample: Sample  # in verl's layout
    response: str
    starts_in_think_block: bool = False
    question: str | None = None


def read_predictions(path: Path, decimal_mark: Mark | None = None) -> Iterator[Prediction]:
    """Yield every prediction. One that cannot be read is an error, as the others' score would pass for the whole."""
    marks = DecimalMarks(path, _COLUMNS, ["ground_truth"], decimal_mark)
    return read_each(path, _COLUMNS, functools.partial(_read, marks))


def _read(marks: DecimalMarks, where: str, record: Record) -> Prediction:
    values = read_values(record)
    names = list(map(field_name, record.value))
    check_format("it", values.get(FORMAT_KEY, FORMAT), FORMAT)
    if absent := [name for name in _COLUMNS if name not in names]:
        raise OraRLError(f"it has no `{absent[0]}`. Its fields are {', '.join(names)}")
    response = values.get("response", "")  # A table cannot tell an empty response from a missing one.
    if not isinstance(response, str):
        raise OraRLError(f"its `response` is not text: {excerpt(response)}")
    extra_info = read_annotation(values.get("extra_info", {}))
    if not isinstance(extra_info, dict):
        raise OraRLError(f"its `extra_info` is not an object: {excerpt(extra_info)}")
    source = str(values.get("data_source", "")).strip()
    truth = {"ground_truth": plain(values.get("ground_truth"))}
    if marks.can_change and (family := find_family(source, extra_info)) in ("math", "spatial_intelligence"):
        truth["ground_truth"] = marks.respell(truth["ground_truth"], may_be_list=family == "math")
    sample = {"data_source": source, "reward_model": truth, "extra_info": extra_info}
    question = None if values.get(QUESTION) is None else str(values[QUESTION])
    return Prediction(where, sample, response, str(values.get(IN_THINK_BLOCK)).lower() == "true", question)
