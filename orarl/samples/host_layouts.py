"""Reads a sample as verl does, but without opening its media, and converts between verl's layout and EasyR1's.

EasyR1's reward functions get only a sample's ground truth, so the column `annotation` packs all that a task needs.
"""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Final, NamedTuple

import pyarrow as pa
import pyarrow.parquet

from orarl.errors import OraRLError, excerpt
from orarl.samples.media import MARKER, REMOTE, Media, embed, embedded_bytes, locate
from orarl.samples.sample import FORMAT_KEY, Sample, is_prepared, read_metadata
from orarl.tasks.maths.marks import find_answer

EASYR1: Final = "easyr1"
FORMAT = 1  # EasyR1's layout has no clips, which format 2 of verl's adds.
PROBLEM, ANSWER, ANNOTATION = "problem", "answer", "annotation"

_LAYOUT_KEY = "orarl_trainer"  # in the file's metadata
_PACKED_START = f'{{"{FORMAT_KEY}":'


class Keys(NamedTuple):
    """verl's `data.prompt_key`, `data.image_key` and `data.video_key`."""

    prompt: str = "prompt"
    image: str = "images"
    video: str = "videos"


def declares_images(path: Path) -> bool:
    """Return whether `datasets` will open the file's entries of `bytes` and `path` itself, before verl sees them."""
    return b'"Image"' in read_metadata(path).get(b"huggingface", b"")


def read_prompt(sample: Any, keys: Keys, has_declared_images: bool) -> tuple[str, list[Media]]:
    """Return the text of all the sample's messages, and its media. Raise where verl would."""
    messages = sample.get(keys.prompt) if isinstance(sample, dict) else None
    if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
        raise OraRLError(f"its `{keys.prompt}` does not list messages, each with a `role` and a `content`")
    markers = MARKER.findall(" ".join(m["content"] for m in messages if isinstance(m["content"], str)))
    columns = {"image": sample.get(keys.image) or [], "video": sample.get(keys.video) or []}
    parts = []
    for kind, entries in columns.items():
        if not isinstance(entries, list):
            raise OraRLError(f"its {kind}s are not a list: {excerpt(entries)}")
        if any(columns.values()) and markers.count(kind) != len(entries):
            raise OraRLError(f"it has {markers.count(kind)} <{kind}> marker(s) for {len(entries)} {kind}(s)")
        for entry in entries:
            if isinstance(entry, dict) and not (kind == "image" and has_declared_images):
                _check_entry(kind, entry)
            parts.append(_as_part(kind, entry))
    for message in messages:
        parts += [{"text": message["content"]}] if isinstance(message["content"], str) else message["content"]
    return "\n".join(part["text"] for part in parts if part.get("text")), find_media(parts)


def as_messages(sample: Sample, keys: Keys) -> list[dict[str, Any]]:
    """Return a prompt that `read_prompt` accepts with its media in the places of their markers, as verl does.

    "See <image>" with the image a.png becomes [{"type": "text", "text": "See "}, {"type": "image", "image": "a.png"}].
    """
    if not (sample.get(keys.image) or sample.get(keys.video)):
        return list(sample[keys.prompt])
    entries = {"image": iter(sample.get(keys.image) or ()), "video": iter(sample.get(keys.video) or ())}

    def split(text: str) -> Iterator[dict[str, Any]]:
        for place, piece in enumerate(MARKER.split(text)):
            is_marker = place % 2 == 1
            if is_marker and piece in entries:
                part = _as_part(piece, next(entries[piece]))
                content, path = part.pop("bytes", None), part.pop("path", None)
                yield part | {piece: embed(content) if content else part.get(piece) or path}
            elif piece:
                yield {"type": "text", "text": f"<{piece}>" if is_marker else piece}

    return [
        message | {"content": list(split(message["content"]))} if isinstance(message["content"], str) else message
        for message in sample[keys.prompt]
    ]


def find_media(parts: list[dict[str, Any]]) -> list[Media]:
    """Return the media in the parts of messages. A relative path starts at the working directory, as for verl."""
    found = []
    for part in parts:
        if (kind := part.get("type")) in ("image", "image_url", "video"):
            name = embed(part["bytes"]) if isinstance(part.get("bytes"), bytes) else part.get(kind) or part.get("path")
            has_frames = kind == "video" and isinstance(name, list)
            names: Any = name if has_frames else [name]
            if not all(isinstance(item, str) and item and "\0" not in item for item in names):
                raise OraRLError(f"{excerpt(part)} holds no path of a file")
            found += [locate(item, is_video=kind == "video" and not has_frames) for item in names]
    return found


def _as_part(kind: str, entry: Any) -> dict[str, Any]:
    return {"type": kind, **entry} if isinstance(entry, dict) else {"type": kind, kind: entry}


def _check_entry(kind: str, entry: Mapping[str, Any]) -> None:
    if nulls := [key for key, value in entry.items() if value is None and key != "path"]:
        raise OraRLError(f"the `{nulls[0]}` of its {kind} is null, which verl or qwen-vl-utils takes for a value")
    if not entry.keys() & {kind, "bytes"}:
        raise OraRLError(f"verl looks for the path of {excerpt(entry)} under `{kind}`")


def _is_message(message: Any) -> bool:
    content = message.get("content") if isinstance(message, dict) and "role" in message else None
    return isinstance(content, str) or (isinstance(content, list) and all(isinstance(part, dict) for part in content))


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
