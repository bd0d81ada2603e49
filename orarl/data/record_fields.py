"""Reads a record's question, annotation and media, under any of the names that the manual lists for them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from orarl.data.media import Media, MediaFinder, embed, locate
from orarl.data.options import read_options
from orarl.data.records import Values, as_list
from orarl.errors import OraRLError, excerpt
from orarl.tasks.numbers import read_number, read_optional
from orarl.tasks.video_qa import LETTERS

QUESTION_FIELDS = ("problem", "question", "prompt", "query", "messages")
ANSWER_FIELDS = ("answer", "ground_truth", "oracle_label", "oracle_labels", "solution")
IMAGE_FIELDS, VIDEO_FIELDS = ("images", "image", "image_path"), ("videos", "video", "video_path")

_ANSWER_COLUMNS = ("start", "end"), ("start_time", "end_time"), ("x1", "y1", "x2", "y2")


class Question(NamedTuple):
    text: str  # with its options, and any markers that the record had
    system: str | None
    options: list[str]  # without their letters
    images: list[Media]
    videos: list[Media]
    video_fps: list[float | None]

    @property
    def media(self) -> list[Media]:
        return self.images + self.videos


def read_question(values: Values, finder: MediaFinder, task: str | None) -> Question:
    name = _first(values, QUESTION_FIELDS)
    if name is None:
        raise OraRLError(f"it has no question. Its fields are {', '.join(values)}; --field question=NAME names one")
    text, system = values[name], None
    images, videos = _entries(values, IMAGE_FIELDS), _entries(values, VIDEO_FIELDS)
    if name == "messages" or isinstance(text, list):
        turns, inside = _read_turns(text)
        text, system = turns.get("user"), turns.get("system")
        images, videos = images or inside["image"], videos or inside["video"]
    text = text.strip() if isinstance(text, str) else ""
    if not text:
        raise OraRLError(f"its `{name}` holds no question: {excerpt(values[name])}")
    if options := read_options(values, task):
        lines = [f"{letter}. {option}" for letter, option in zip(LETTERS, options, strict=False)]
        text = text if all(line in text for line in lines) else "\n".join([text, *lines])
    return Question(
        text,
        system,
        options,
        [_find_media(entry, False, finder) for entry in images],
        [_find_media(entry, True, finder) for entry in videos],
        [read_optional(entry.get("fps")) if isinstance(entry, dict) else None for entry in videos],
    )


def find_annotation(values: Values, has_sizes: bool) -> Any:
    """Return the annotation as the record spells it. `has_sizes` says that the caller takes boxes as x, y, w, h."""
    if name := _first(values, ANSWER_FIELDS):
        return values[name]
    if "messages" in values and (answer := _read_turns(values["messages"])[0].get("assistant")):
        return answer
    for columns in _ANSWER_COLUMNS:
        if all(column in values for column in columns):
            return [values[column] for column in columns]
    if all(column in values for column in "xywh"):
        x, y, width, height = (read_number(values[column]) for column in "xywh")
        return [x, y, width, height] if has_sizes else [x, y, x + width, y + height]
    raise OraRLError(f"it has no annotation. Its fields are {', '.join(values)}; --field answer=NAME names one")


def _first(values: Values, names: Sequence[str]) -> str | None:
    return next((name for name in names if name in values), None)


def _entries(values: Values, names: Sequence[str]) -> list[Any]:
    for name in names:
        if name in values and (entries := as_list(values[name])):
            return entries
    return []


def _find_media(entry: Any, is_video: bool, finder: MediaFinder) -> Media:
    name = entry
    if isinstance(entry, dict):
        if isinstance(entry.get("bytes"), bytes) and not is_video:
            return locate(embed(entry["bytes"]), is_video)
        name = entry.get("path") or entry.get("video") or entry.get("image")
    name = str(name).strip() if isinstance(name, str | int) else ""
    if not name:
        raise OraRLError(f"{excerpt(entry)} is not the path of {'a video' if is_video else 'an image'}")
    return locate(name, is_video) if name.startswith("data:") else finder.find(name, is_video)


def _read_turns(messages: Any) -> tuple[dict[str, str], dict[str, list[Any]]]:
    """Return the text of the first user and system turns and of the last assistant turn, and the user turn's media.

    The user's parts [{"text": "Find "}, {"type": "video", "video": "a.mp4"}] give the text "Find <video>".
    """
    turns: dict[str, str] = {}
    media: dict[str, list[Any]] = {"image": [], "video": []}
    for message in as_list(messages):
        if not (isinstance(message, dict) and isinstance(message.get("content"), str | list)):
            raise OraRLError(f"{excerpt(message)} is not a message with a `role` and a `content`")
        role, content = str(message.get("role")).lower(), message["content"]
        if role == "assistant" or role not in turns:
            parts = [{"text": content}] if isinstance(content, str) else content
            turns[role] = "".join(_read_part(part, media if role == "user" else {}) for part in parts)
    return turns, media


def _read_part(part: Any, media: dict[str, list[Any]]) -> str:
    if isinstance(part, dict) and isinstance(part.get("text"), str):
        return part["text"]
    if not (isinstance(part, dict) and str(part.get("type")) in media):
        raise OraRLError(f"the part {excerpt(part)} of a message is neither text nor the user's image or video")
    media[part["type"]].append(part)
    return f"<{part['type']}>"
