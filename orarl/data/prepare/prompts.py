"""Writes a sample's messages and the entries of its media."""

from collections.abc import Sequence
from typing import Any

from orarl.data.dialogues import SYSTEM, USER
from orarl.data.media import MARKER
from orarl.data.record_fields import Question
from orarl.data.sources import MIN_PIXELS, Source
from orarl.errors import OraRLError
from orarl.tasks.numbers import read_optional

DEFAULT_FPS = 2.0


def write_messages(question: Question, instruction: str) -> list[dict[str, str]]:
    """Return the messages, with one marker for each image and video. Without any markers, the media come first."""
    messages = [{"role": turn.role, "content": turn.text} for turn in question.history]
    messages.append({"role": USER, "content": f"{question.text}\n{instruction}" if instruction else question.text})
    wanted = ["video" if item.is_video else "image" for item in question.media]
    found = MARKER.findall(question.whole_text) if wanted else []
    if wanted and not found:
        first = next(message for message in messages if message["role"] == USER)
        first["content"] = "".join(f"<{kind}>" for kind in wanted) + f"\n{first['content']}"
    elif wanted and (sorted(found) != wanted or MARKER.search(question.system or "")):
        counts = f"{len(question.images)} image(s) and {len(question.videos)} video(s)"
        raise OraRLError(f"its markers, {' '.join(f'<{kind}>' for kind in found)}, do not match its {counts}")
    return messages if question.system is None else [{"role": SYSTEM, "content": question.system}, *messages]


def write_images(question: Question, pixels: int) -> Sequence[dict[str, Any]]:
    return [{"image": item.path, "min_pixels": MIN_PIXELS, "max_pixels": pixels} for item in question.images]


def write_videos(question: Question, source: Source) -> Sequence[dict[str, Any]]:
    frames = {"max_frames": source.max_frames, "min_pixels": MIN_PIXELS, "max_pixels": source.frame_pixels}
    return [
        {"video": item.path, "fps": source.fps or read_optional(entry.get("fps")) or DEFAULT_FPS, **frames}
        for item, entry in zip(question.videos, question.video_entries, strict=True)
    ]
