"""EasyR1's layout of a data set, from and to verl's.

Its reward functions get a row's ground truth and nothing else, so the column `annotation` packs all that a task needs.
"""

import base64
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from orarl.data.media import REMOTE, Media, locate
from orarl.data.schema import FORMAT, FORMAT_KEY, is_prepared
from orarl.tasks.math import find_answer

EASYR1 = "easyr1"
PROBLEM, ANSWER, ANNOTATION = "problem", "answer", "annotation"

_LAYOUT_KEY = "orarl_trainer"  # in the file's metadata
_PACKED_START = f'{{"{FORMAT_KEY}":'


def pack(task: str, ground_truth: Any, extra_info: Mapping[str, Any]) -> str:
    extra = {name: value for name, value in extra_info.items() if value is not None and name != FORMAT_KEY}
    return json.dumps({FORMAT_KEY: FORMAT, "task": task, "ground_truth": ground_truth, "extra_info": extra})


def unpack(value: Any) -> tuple[str, Any, dict[str, Any]] | None:
    """The arguments of `pack`, or None for any other ground truth."""
    if not (isinstance(value, str) and value.startswith(_PACKED_START)):
        return None
    fields = json.loads(value)
    is_prepared({"extra_info": fields})  # raises for a later format
    return fields["task"], fields["ground_truth"], fields["extra_info"] | {FORMAT_KEY: FORMAT}


def as_sample(row: Mapping[str, Any], answer_key: str, number: int, task: str | None) -> dict[str, Any]:
    """Its annotation where verl has it. Its other columns are in `extra_info` too. `task` replaces the row's own."""
    others = {"index": number, **(extra if isinstance(extra := row.get("extra_info"), dict) else {}), **row}
    name = task or row.get("data_source") or "data"
    name, truth, extra = unpack(row[answer_key]) or (name, row[answer_key], others)
    return {**row, "data_source": name, "reward_model": {"ground_truth": truth}, "extra_info": extra}


def why_unreadable(images: Sequence[Media], videos: Sequence[Media]) -> str | None:
    if images and videos:
        return "it has images and videos, and EasyR1 reads only one kind in a row"
    return next((f"EasyR1 cannot open the URL {item}" for item in images if item.path.startswith(REMOTE)), None)


def has_layout(path: Path) -> bool:
    """Whether `rewrite` wrote this file."""
    try:
        return (pyarrow.parquet.read_schema(path).metadata or {}).get(_LAYOUT_KEY.encode()) == EASYR1.encode()
    except (OSError, ValueError):  # not Parquet
        return False


def rewrite(paths: Sequence[Path]) -> None:
    """Replace files of prepared data by the same rows in EasyR1's layout, all with the same columns."""
    schema = _choose_schema(paths)
    holds_bytes = "images" in schema.names and schema.field("images").type.value_type == pa.binary()
    for path in paths:
        draft = path.with_suffix(f".{EASYR1}")
        with pyarrow.parquet.ParquetWriter(draft, schema, compression="zstd") as writer:
            for rows in _read(path, None):
                writer.write(pa.RecordBatch.from_pylist([_convert(row, holds_bytes) for row in rows], schema))
        draft.replace(path)


def _choose_schema(paths: Sequence[Path]) -> pa.Schema:
    """EasyR1 takes a column of media for a sign that each row needs the processor, so none is there without cause."""
    columns = dict.fromkeys(("data_source", PROBLEM, ANSWER, "solution", ANNOTATION), pa.string())
    for row in (row for path in paths for rows in _read(path, ["images", "videos"]) for row in rows):
        columns |= {name: pa.list_(pa.string()) for name, entries in row.items() if entries and name not in columns}
        if any(image["image"].startswith("data:") for image in row["images"]):
            columns["images"] = pa.list_(pa.binary())
    return pa.schema(columns, metadata={FORMAT_KEY: str(FORMAT), _LAYOUT_KEY: EASYR1})


def _read(path: Path, columns: list[str] | None) -> Any:
    with pyarrow.parquet.ParquetFile(path) as file:
        for group in range(file.num_row_groups):
            yield file.read_row_group(group, columns).to_pylist()


def _convert(row: Mapping[str, Any], holds_bytes: bool) -> dict[str, Any]:
    task, truth = row["data_source"], row["reward_model"]["ground_truth"]
    final = find_answer(truth) if task == "math" else None
    images = [image["image"] for image in row["images"]]
    return {
        "data_source": task,
        PROBLEM: "\n\n".join(message["content"] for message in row["prompt"]),  # EasyR1 has no system message
        ANSWER: truth if final is None else final.answer,
        "solution": row["extra_info"]["solution"] if final is None else truth if final.start else None,
        ANNOTATION: pack(task, truth, row["extra_info"]),
        "images": list(map(_read_image, images)) if holds_bytes else images,
        "videos": [video["video"] for video in row["videos"]],
    }


def _read_image(path: str) -> bytes:
    return base64.b64decode(path.partition(",")[2]) if locate(path, False).is_embedded else Path(path).read_bytes()
