"""Defines prepared data: Parquet in verl's layout, with one schema for every task, so that files can be mixed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from orarl.data.clips import CLIP_MARK, END, START
from orarl.errors import OraRLError
from orarl.tasks.registry import RECORD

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
