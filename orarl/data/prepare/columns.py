"""Works out which of a record's fields are read, and stops at an unread one that would change its meaning."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from orarl.data import record_fields
from orarl.data.clips import find_clip_fields, suggests_a_window
from orarl.data.options import find_option_fields
from orarl.data.record_fields import BODY_FIELDS, IMAGE_FIELDS, QUESTION_FIELDS, VIDEO_FIELDS, first_of
from orarl.data.schema import FORMAT_KEY, NUMBER_FIELDS, TEXT_FIELDS
from orarl.errors import NeedsSetting
from orarl.tasks.placeholders import is_placeholder
from orarl.tasks.registry import FAMILY_FIELDS

_ALWAYS_READ = {*TEXT_FIELDS, *NUMBER_FIELDS, *FAMILY_FIELDS, *BODY_FIELDS, "source", "system"} - {"solution"}
_ALWAYS_READ |= {FORMAT_KEY, record_fields.QUESTION_NUMBER}
_PART_OF_A_QUESTION = ("hint", "table", "input", "instruction", "subtitle", "subtitles", "history", "system_prompt")
_MORE_MEDIA = re.compile(r"(?:image|video|audio)_?[0-9]+|audios?")


class Traits(NamedTuple):
    """What decides, beside the names of a record's fields, which of them are read."""

    family: str
    has_reply: bool
    has_options: bool
    has_images: bool
    has_videos: bool
    has_boxes: bool


class Columns(NamedTuple):
    annotation: Sequence[str]
    clip: Sequence[str]
    unread: frozenset[str]
    suspects: list[str]  # those of the unread fields whose names suggest that they change the record's meaning


@functools.lru_cache(1024)
def find_columns(names: tuple[str, ...], traits: Traits, read_otherwise: frozenset[str]) -> Columns:
    annotation = record_fields.find_annotation_fields(names, traits.has_reply)
    clip = find_clip_fields(dict.fromkeys(names), annotation) if traits.has_videos else ()
    read = {first_of(names, QUESTION_FIELDS), *annotation, *clip, *find_option_fields(names, traits.has_options)}
    for has_any, synonyms in ((traits.has_images, IMAGE_FIELDS), (traits.has_videos, VIDEO_FIELDS)):
        read |= {first_of(names, (*synonyms, record_fields.ANY_MEDIA))} if has_any else set(synonyms)
    read |= {"solution"} if traits.family == "math" else set()
    read |= {"objects"} if traits.has_reply else set()
    read |= {"duration"} if clip and set(clip) <= set(names) else set()
    read |= {"width", "height"} if traits.has_boxes else set()
    unread = frozenset(names) - read - _ALWAYS_READ - read_otherwise
    may_be_window = traits.has_videos and not clip
    suspects = [name for name in sorted(unread) if _is_suspect(name, may_be_window, len(annotation) > 1)]
    return Columns(annotation, clip, unread, suspects)


def require_harmless(suspects: list[str], values: dict[str, object], question: str) -> None:
    """Raise for an unread field that seems to belong to the question, to its media or to its video's window."""
    for name in suspects:
        text = str(values[name]).strip()
        if is_placeholder(text) or text.lower() in ("true", "false"):
            continue
        if name in _PART_OF_A_QUESTION:
            if text in question:
                continue
            meaning, fix = "a part of the question", f"To put it before the question, add --field body={name}"
        elif _MORE_MEDIA.fullmatch(name):
            meaning, fix = "media that the question needs", "List all images in `images` and all videos in `videos`"
        else:
            meaning = "the window of a clip"
            fix = "If it does, name the window's seconds with --field video_start=NAME and --field video_end=NAME"
        raise NeedsSetting(f"its column `{name}` may hold {meaning}. {fix}. To go on without it, add --ignore {name}.")


def _is_suspect(name: str, may_be_window: bool, is_spread: bool) -> bool:
    """Beside an annotation that `is_spread` over columns, a name such as `start_frame` gives it in another unit."""
    is_window = may_be_window and suggests_a_window(name) and ("clip" in name or not is_spread)
    return bool(name in _PART_OF_A_QUESTION or _MORE_MEDIA.fullmatch(name) or is_window)
