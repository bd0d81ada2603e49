"""Reads a data set's samples as questions for a model, and the predictions that answer them.

A prediction is a record of `data_source`, `response`, `ground_truth` and, optionally, `extra_info`.
"""

import functools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from orarl.errors import OraRLError, excerpt
from orarl.samples.host_layouts import Keys
from orarl.samples.readers import read_each
from orarl.samples.records import Record, field_name, read_values
from orarl.samples.sample import FORMAT_KEY, Sample, check_format, digest, ground_truth
from orarl.tasks.annotations import plain, read_annotation
from orarl.tasks.registry import find_family
from orarl.toolkit.decimal_marks import DecimalMarks, Mark
from orarl.toolkit.generate.answers import Chat, read_chats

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


class Question(NamedTuple):
    chat: Chat
    fields: dict[str, Any]  # what its prediction records beside the response

    def answered(self, response: str, starts_in_think_block: bool = False, number: str | None = None) -> Prediction:
        sample = {name: self.fields[name] for name in ("data_source", "extra_info")}
        sample["reward_model"] = {"ground_truth": self.fields["ground_truth"]}
        return Prediction(self.chat.where, sample, response, starts_in_think_block, number)


def read_questions(paths: Sequence[Path], keys: Keys) -> list[Question]:
    questions = []
    for path in paths:
        for chat, sample in read_chats(path, keys, "`orarl data prepare` writes what this command reads."):
            fields = {"data_source": str(sample.get("data_source")), "ground_truth": ground_truth(sample)}
            fields |= {"extra_info": sample.get("extra_info") or {}, "prompt": digest(chat.messages)}
            questions.append(Question(chat, json.loads(json.dumps(plain(fields), default=str))))
    if not questions:
        raise OraRLError(f"There is no row in {', '.join(map(str, paths))}.")
    return questions
