"""A row of any verl data set, read as verl reads it, but without opening its media."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.parquet

from orarl.data.media import Media, embed, locate
from orarl.data.record_fields import MARKER
from orarl.data.samples import Sample
from orarl.errors import OraRLError, excerpt


class Keys(NamedTuple):
    """verl's `data.prompt_key`, `data.image_key` and `data.video_key`."""

    prompt: str = "prompt"
    image: str = "images"
    video: str = "videos"


def declares_images(path: Path) -> bool:
    """Whether `datasets` will open the file's entries of `bytes` and `path` itself, before verl sees them."""
    with contextlib.suppress(OSError, ValueError):  # not Parquet
        return b'"Image"' in (pyarrow.parquet.read_schema(path).metadata or {}).get(b"huggingface", b"")
    return False


def read_prompt(sample: Any, keys: Keys, has_declared_images: bool) -> tuple[str, list[Media]]:
    """The text of all its messages, and its media. Raises where verl would."""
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
            parts.append({"type": kind, **(entry if isinstance(entry, dict) else {kind: entry})})
    for message in messages:
        parts += [{"text": message["content"]}] if isinstance(message["content"], str) else message["content"]
    return "\n".join(part["text"] for part in parts if part.get("text")), find_media(parts)


def as_messages(sample: Sample, keys: Keys) -> list[dict[str, Any]]:
    """With its media in the places of their markers, as verl gives them to a processor. Call `read_prompt` first."""
    entries = {"image": iter(sample.get(keys.image) or ()), "video": iter(sample.get(keys.video) or ())}
    if not (sample.get(keys.image) or sample.get(keys.video)):
        return list(sample[keys.prompt])

    def as_part(place: int, piece: str) -> dict[str, Any]:
        if place % 2 == 0 or piece not in entries:
            return {"type": "text", "text": f"<{piece}>" if place % 2 else piece}
        fields = dict(entry) if isinstance(entry := next(entries[piece]), dict) else {piece: entry}
        content, path = fields.pop("bytes", None), fields.pop("path", None)
        return {"type": piece, **fields, piece: embed(content) if content else fields.get(piece) or path}

    return [
        {**message, "content": [as_part(*each) for each in enumerate(MARKER.split(message["content"])) if each[1]]}
        if isinstance(message["content"], str)
        else message
        for message in sample[keys.prompt]
    ]


def find_media(parts: list[dict[str, Any]]) -> list[Media]:
    """Of the parts of messages. A relative path starts at the working directory, as it does for verl."""
    found = []
    for part in parts:
        if (kind := part.get("type")) in ("image", "image_url", "video"):
            name = embed(part["bytes"]) if isinstance(part.get("bytes"), bytes) else part.get(kind) or part.get("path")
            names: list[Any] = (
                name if kind == "video" and isinstance(name, list) else [name]
            )  # a video may list its frames
            if not all(isinstance(item, str) and item and "\0" not in item for item in names):
                raise OraRLError(f"{excerpt(part)} holds no path of a file")
            found += [locate(item, is_video=kind == "video" and item is name) for item in names]
    return found


def _check_entry(kind: str, entry: Mapping[str, Any]) -> None:
    if nulls := [key for key, value in entry.items() if value is None and key != "path"]:
        raise OraRLError(f"the `{nulls[0]}` of its {kind} is null, which verl or qwen-vl-utils takes for a value")
    if not entry.keys() & {kind, "bytes"}:
        raise OraRLError(f"verl looks for the path of {excerpt(entry)} under `{kind}`")


def _is_message(message: Any) -> bool:
    content = message.get("content") if isinstance(message, dict) and "role" in message else None
    return isinstance(content, str) or (isinstance(content, list) and all(isinstance(part, dict) for part in content))
