"""Makes samples for a user's reward function, which gets the annotation and the record's fields with their types.

Until they are written, the samples keep those as JSON in `extra_info.record`, so that all batches have one schema.
"""

import json
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from orarl.errors import NeedsSetting, OraRLError
from orarl.samples.records import LeftOut
from orarl.samples.sample import FORMAT_KEY, SCHEMA
from orarl.tasks.registry import RECORD
from orarl.tasks.task import Task
from orarl.toolkit.check.judge import OracleJudge

TASK = Task(lambda truth, extra_info: truth, score=lambda *_: 0.0, oracle=str, instruction=lambda truth: "")
_OURS = SCHEMA.field("extra_info").type


def check_oracle(judge: OracleJudge, sample: dict[str, Any], has_task: bool, answer_format: str | None) -> str:
    """Write the oracle of a sample that has no task, and score it. Return why its solution is left out, if it is."""
    wrong = ""
    if not has_task:
        extra = sample["extra_info"]
        extra[FORMAT_KEY] = None  # A run then treats it as any other data set of verl, whatever its name.
        if extra.get("solution") and not extra.get("oracle"):
            extra["oracle"], wrong = judge.complete_solution(unpack(sample), answer_format)
        elif answer_format:
            extra.setdefault("oracle", answer_format.replace("{answer}", sample["reward_model"]["ground_truth"]))
    match judge.judge(unpack(sample), is_trained=True):
        case "oracle_above_full_score", reason:
            raise NeedsSetting(f"{reason}. Give the score of a right answer with --full-score.")
        case "oracle_below_full_score", reason:
            raise LeftOut("bad_annotation", f"{reason}. If the function wants a format, state it with --answer-format")
        case kind, reason:
            raise LeftOut(kind if kind == "reward_failed" else "bad_annotation", reason)
    return wrong


def unpack(sample: dict[str, Any]) -> dict[str, Any]:
    """Return the sample as it is written. One that has a task stays as it is."""
    if (extra := sample["extra_info"])[FORMAT_KEY]:
        return sample
    fields = json.loads(extra[RECORD])
    reward_model = sample["reward_model"] | {"ground_truth": fields.pop("ground_truth")}
    others = {name: value for name, value in fields.items() if name not in _OURS.names}
    return sample | {"reward_model": reward_model, "extra_info": extra | others | {RECORD: None}}


def find_schema(batches: Iterable[pa.RecordBatch]) -> pa.Schema:
    """Return the schema of prepared data, with the types of these samples' annotations and further fields."""
    names = ["reward_model", "extra_info"]
    try:
        found = [pa.Table.from_pylist([*map(unpack, batch.select(names).to_pylist())]).schema for batch in batches]
        own = pa.unify_schemas([*found, pa.schema({"extra_info": _OURS})], promote_options="permissive")
        schema = pa.schema([own.field(field.name) if field.name in names else field for field in SCHEMA])
        pyarrow.parquet.write_table(schema.empty_table(), pa.BufferOutputStream())
    except (pa.ArrowException, OverflowError) as error:
        fix = "Leave a field out with --ignore, or make the annotation text with --field 'answer={{NAME}}'."
        raise OraRLError(f"Parquet needs one type for each field in all records: {error}. {fix}") from None
    return schema.with_metadata(SCHEMA.metadata)
