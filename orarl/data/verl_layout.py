"""Reads a sample of any verl data set as verl does, but without opening its media."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from orarl.data.media import MARKER, Media, embed, locate
from orarl.data.samples import Sample
from orarl.data.schema import read_metadata
from orarl.errors import OraRLError, excerpt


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
