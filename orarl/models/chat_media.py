"""Decodes the images and videos in a chat's messages, scaled and sampled as in training under verl."""

from collections.abc import Mapping, Sequence
from typing import Any

from orarl.data.clips import CLIP_MARK
from orarl.errors import OraRLError, import_extra
from orarl.models.video import count_from_first_frame, prefer_pyav

Messages = Sequence[Mapping[str, Any]]


def has_media(messages: Messages) -> bool:
    contents = (message["content"] or "" for message in messages)
    parts = (part for content in contents if not isinstance(content, str) for part in content)
    return any(part.get("type", "text") != "text" for part in parts)


def decode_media(messages: Messages, patch_size: int, where: str) -> tuple[list[Any], list[Any]]:
    """Return the images, and each video's frames and metadata."""
    vision = import_extra("qwen_vl_utils.vision_process", "media", "Reading images and videos")
    prefer_pyav(vision)
    try:
        images, videos = vision.process_vision_info(list(messages), False, True, patch_size)
    except Exception as error:  # decoders raise many kinds
        raise OraRLError(
            f"{where}: its media cannot be read: {error!r}. `orarl data check` lists all such rows."
        ) from error
    entries = (part for part in vision.extract_vision_info(list(messages)) if "video" in part)
    for entry, video in zip(entries, videos or (), strict=True):
        if entry.get(CLIP_MARK):
            count_from_first_frame(video)
    return images or [], videos or []
