"""A sample is one record of a data set in the form that verl gives it. Prepared data is Parquet with such records.

Every task has the same schema, so that files can be mixed.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from orarl.errors import OraRLError, excerpt
from orarl.samples.media import CLIP_MARK, END, START
from orarl.tasks.annotations import plain
from orarl.tasks.registry import RECORD

Sample = Mapping[str, Any]

CHOSEN_ANSWER = "orarl_answer"  # If the ground truth is a list or a record, a copy of its sample has one answer here.
FORMAT_KEY, FORMAT = "orarl_format", 2  # in each row's extra_info, the file's metadata and the manifest
LATE_BY = 0.1  # seconds by which a span may pass its clip's end, since both are rounded

# qwen-vl-utils takes a null for a value, so every field of a media entry is always set.
_IMAGE = pa.struct([("image", pa.string()), ("min_pixels", pa.int64()), ("max_pixels", pa.int64())])
_VIDEO = pa.struct(
    [("video", pa.string()), ("fps", pa.float64())]
    + [(name, pa.int64()) for name in ("max_frames", "min_pixels", "max_pixels")]
    + [(START, pa.float64()), (END, pa.float64()), (CLIP_MARK, pa.bool_())]  # Format 1 lacks these.
)
TEXT_FIELDS = ("problem_id", "problem_type", "question_type", "data_type", "segmentation_output", "solution", "oracle")
NUMBER_FIELDS = ("fps", "video_second")
_EXTRA_INFO = pa.struct(
    [(name, pa.int64()) for name in (FORMAT_KEY, "index")]
    + [(name, pa.string()) for name in ("source", "origin", "question", *TEXT_FIELDS, RECORD)]
    + [(name, pa.float64()) for name in NUMBER_FIELDS]
)
SCHEMA = pa.schema(
    {
        "data_source": pa.string(),
        "prompt": pa.list_(pa.struct([("role", pa.string()), ("content", pa.string())])),
        "images": pa.list_(_IMAGE),
        "videos": pa.list_(_VIDEO),
        "reward_model": pa.struct([("style", pa.string()), ("ground_truth", pa.string())]),
        "extra_info": _EXTRA_INFO,
    },
    metadata={FORMAT_KEY: str(FORMAT)},
)


def describe(sample: Sample) -> str:
    """Return a name by which the user can find the sample in their file."""
    index = lookup(sample, "extra_info.index")
    where = f"{sample.get('data_source')}" + ("" if index is None else f", index {index}")
    return f"{where}, prompt {excerpt(message_text(sample['raw_prompt'][-1]), 120)}"


def message_text(message: Mapping[str, Any]) -> str:
    """Return a chat message without its images and videos."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else " ".join(part["text"] for part in content if part.get("text"))


def ground_truth(sample: Sample) -> Any:
    return lookup(sample, "reward_model.ground_truth")


def written_answer(sample: Sample) -> str:
    """Return the annotation as an oracle may spell it, or empty text if it is no answer."""
    return sample[CHOSEN_ANSWER] if CHOSEN_ANSWER in sample else as_text(ground_truth(sample))


def read_messages(sample: Sample) -> list[Mapping[str, Any]]:
    """Return the prompt's messages. A record has them under `prompt` until verl has read it."""
    messages = sample.get("raw_prompt", sample.get("prompt"))
    return [] if messages is None or isinstance(messages, str) else list(messages)


def question_text(sample: Sample) -> str:
    return "\n".join(map(message_text, read_messages(sample)))


def lookup(sample: Sample, key: str) -> Any:
    """Return the value of a column such as `solution` or `extra_info.solution`, or None."""
    if key in sample:
        return sample[key]
    column, _, rest = key.partition(".")
    return lookup(sample[column], rest) if isinstance(sample.get(column), Mapping) else None


def as_json(value: Any) -> str:
    """Return text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(plain(value), ensure_ascii=False, default=str)


def as_text(value: Any) -> str:
    """Return what `as_json` does, but the empty string for a null or blank value."""
    value = plain(value)
    is_blank = not value.strip() if isinstance(value, str) else value in (None, [], {}) or value != value
    return "" if is_blank else as_json(value)


def check_format(subject: object, version: Any, known: int) -> None:
    """Raise unless `version` is one up to `known`, which a table may spell as text. `subject` starts the message."""
    if str(version).removesuffix(".0") not in map(str, range(1, known + 1)):
        raise OraRLError(f"{subject} has {FORMAT_KEY} {version}, but this orarl reads {known}. Upgrade it.")


def is_prepared(sample: Mapping[str, Any]) -> bool:
    version = (sample.get("extra_info") or {}).get(FORMAT_KEY)
    if version is not None:
        check_format("The data", version, FORMAT)
    return version is not None


def read_metadata(path: Path) -> dict[bytes, bytes]:
    """Return the metadata of a Parquet file, and none for any other path."""
    try:
        return pyarrow.parquet.read_schema(path).metadata or {}
    except (OSError, ValueError):
        return {}


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]
