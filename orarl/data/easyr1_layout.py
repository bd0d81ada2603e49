"""Converts between EasyR1's layout of a data set and verl's.

EasyR1's reward functions get only a sample's ground truth, so the column `annotation` packs all that a task needs.
"""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Final

import pyarrow as pa
import pyarrow.parquet

from orarl.data.media import REMOTE, Media, embedded_bytes, locate
from orarl.data.samples import Sample
from orarl.data.schema import FORMAT_KEY, is_prepared, read_metadata
from orarl.tasks.maths.marks import find_answer

EASYR1: Final = "easyr1"
FORMAT = 1  # This layout has no clips, which format 2 of verl's adds.
PROBLEM, ANSWER, ANNOTATION = "problem", "answer", "annotation"

_LAYOUT_KEY = "orarl_trainer"  # in the file's metadata
_PACKED_START = f'{{"{FORMAT_KEY}":'


def pack(task: str, ground_truth: Any, extra_info: Mapping[str, Any]) -> str:
    extra = {name: value for name, value in extra_info.items() if value is not None and name != FORMAT_KEY}
    return json.dumps({FORMAT_KEY: FORMAT, "task": task, "ground_truth": ground_truth, "extra_info": extra})


def unpack(value: Any) -> tuple[str, Any, dict[str, Any]] | None:
    """Return the arguments of `pack`, or None for any other ground truth."""
    if not (isinstance(value, str) and value.startswith(_PACKED_START)):
        return None
    fields = json.loads(value)
    is_prepared({"extra_info": fields})  # This raises for a later format.
    return fields["task"], fields["ground_truth"], fields["extra_info"] | {FORMAT_KEY: FORMAT}


def as_sample(row: Mapping[str, Any], answer_key: str, number: int, task: str | None) -> dict[str, Any]:
    """Return one of EasyR1's rows with its annotation where verl has it, and all its columns in `extra_info` too."""
    given = row.get("extra_info")
    extra = {"index": number, **(given if isinstance(given, dict) else {}), **row}
    name, truth, extra = unpack(row[answer_key]) or (task or row.get("data_source") or "data", row[answer_key], extra)
    return {**row, "data_source": name, "reward_model": {"ground_truth": truth}, "extra_info": extra}


def why_unreadable(images: Sequence[Media], videos: Sequence[Media]) -> str | None:
    if images and videos:
        return "it has images and videos, and EasyR1 reads only one kind in a row"
    return next((f"EasyR1 cannot open the URL {item}" for item in images if item.path.startswith(REMOTE)), None)


def has_layout(path: Path) -> bool:
    """Return whether `rewrite` wrote this file."""
    return read_metadata(path).get(_LAYOUT_KEY.encode()) == EASYR1.encode()


def rewrite(paths: Sequence[Path]) -> None:
    """Replace files of prepared data by the same samples in EasyR1's layout, all with the same columns."""
    schema = _choose_schema(paths)
    holds_bytes = "images" in schema.names and schema.field("images").type.value_type == pa.binary()
    for path in paths:
        draft = path.with_suffix(f".{EASYR1}")
        with pyarrow.parquet.ParquetWriter(draft, schema, compression="zstd") as writer:
            for samples in _read_row_groups(path):
                writer.write(pa.RecordBatch.from_pylist([_convert(sample, holds_bytes) for sample in samples], schema))
        draft.replace(path)


def _choose_schema(paths: Sequence[Path]) -> pa.Schema:
    """Add a column of media only if a sample has some, since EasyR1 then gives every sample to the processor."""
    columns = dict.fromkeys(("data_source", PROBLEM, ANSWER, "solution", ANNOTATION), pa.string())
    columns[ANSWER] = pyarrow.parquet.read_schema(paths[0]).field("reward_model").type["ground_truth"].type
    for path in paths:
        for sample in itertools.chain.from_iterable(_read_row_groups(path, ["images", "videos"])):
            for name in filter(sample.get, ("images", "videos")):
                columns.setdefault(name, pa.list_(pa.string()))
            if any(image["image"].startswith("data:") for image in sample["images"]):
                columns["images"] = pa.list_(pa.binary())
    return pa.schema(columns, metadata={FORMAT_KEY: str(FORMAT), _LAYOUT_KEY: EASYR1})


def _read_row_groups(path: Path, columns: list[str] | None = None) -> Iterator[list[dict[str, Any]]]:
    with pyarrow.parquet.ParquetFile(path) as file:
        for group in range(file.num_row_groups):
            yield file.read_row_group(group, columns).to_pylist()


def _convert(sample: Sample, holds_bytes: bool) -> dict[str, Any]:
    """Return EasyR1's columns. The math annotation "2 + 2 = 4 #### 4" is the solution there, and its answer is "4"."""
    task, truth = sample["data_source"], sample["reward_model"]["ground_truth"]
    answer, solution = truth, sample["extra_info"]["solution"]
    if task == "math" and is_prepared(sample) and (final := find_answer(truth)) is not None:
        answer = final.answer
        solution = truth if final.start else None
    images = [image["image"] for image in sample["images"]]
    return {
        "data_source": task,
        PROBLEM: join_messages(sample["prompt"]),
        ANSWER: answer,
        "solution": solution,
        ANNOTATION: pack(task, truth, sample["extra_info"]),
        "images": list(map(_read_image, images)) if holds_bytes else images,
        "videos": [video["video"] for video in sample["videos"]],
    }


def join_messages(messages: Sequence[Mapping[str, str]]) -> str:
    """Return one text, since EasyR1 has neither a system message nor earlier turns. A dialogue names its speakers."""
    if not any(message["role"] == "assistant" for message in messages):
        return "\n\n".join(message["content"] for message in messages)
    return "\n\n".join(f"{message['role'].title()}: {message['content']}" for message in messages)


def _read_image(path: str) -> bytes:
    return embedded_bytes(path) if locate(path, is_video=False).is_embedded else Path(path).read_bytes()
