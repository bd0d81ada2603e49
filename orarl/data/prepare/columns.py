"""Works out which of a record's fields are read, and stops at an unread one that would change its meaning."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from orarl.data import record_fields
from orarl.data.clips import find_clip_fields
from orarl.data.options import find_option_fields
from orarl.data.record_fields import BODY_FIELDS, IMAGE_FIELDS, QUESTION_FIELDS, VIDEO_FIELDS, first_of
from orarl.data.schema import FORMAT_KEY, NUMBER_FIELDS, TEXT_FIELDS
from orarl.errors import NeedsSetting
from orarl.tasks.registry import FAMILY_FIELDS

_ALWAYS_READ = {*TEXT_FIELDS, *NUMBER_FIELDS, *FAMILY_FIELDS, *BODY_FIELDS, "source", "system"} - {"solution"}
_ALWAYS_READ |= {FORMAT_KEY, record_fields.QUESTION_NUMBER}
_PART_OF_A_QUESTION = ("hint", "table", "input", "instruction", "subtitle", "subtitles")
_PART_OF_A_WINDOW = re.compile(r"(?:\A|_)(?:start|end|begin|offset)(?:_|\Z)|\A(?:start|end)(?:time|frame|sec)")
_MORE_MEDIA = re.compile(r"(?:image|video|audio)_?[0-9]+|audios?")


class Traits(NamedTuple):
    """What decides, beside the names of a record's fields, which of them are read."""

    family: str
    has_reply: bool
    has_options: bool
    has_images: bool
    has_videos: bool
    is_in_pixels: bool


class Columns(NamedTuple):
    annotation: Sequence[str]
    clip: Sequence[str]
    unread: frozenset[str]


@functools.lru_cache(1024)
def find_columns(names: tuple[str, ...], traits: Traits) -> Columns:
    annotation = record_fields.find_annotation_fields(names, traits.has_reply)
    clip = find_clip_fields(dict.fromkeys(names), annotation) if traits.has_videos else ()
    read = {first_of(names, QUESTION_FIELDS), *annotation, *clip, *find_option_fields(names, traits.has_options)}
    for has_any, synonyms in ((traits.has_images, IMAGE_FIELDS), (traits.has_videos, VIDEO_FIELDS)):
        read |= {first_of(names, (*synonyms, record_fields.ANY_MEDIA))} if has_any else set(synonyms)
    read |= {"solution"} if traits.family == "math" else set()
    read |= {"objects"} if traits.has_reply else set()
    read |= {"duration"} if clip else set()
    read |= {"width", "height"} if traits.is_in_pixels else set()
    return Columns(annotation, clip, frozenset(names) - read - _ALWAYS_READ)


def require_harmless(unread: frozenset[str], values: dict[str, object], question: str, may_be_clip: bool) -> None:
    """Raise for an unread field that seems to belong to the question, to its media or to its video's window."""
    for name in _find_suspects(unread, may_be_clip):
        if name in _PART_OF_A_QUESTION:
            if str(values.get(name, "")).strip() in question:
                continue
            meaning, fix = "a part of the question", f"To put it before the question, add --field body={name}"
        elif _MORE_MEDIA.fullmatch(name):
            meaning, fix = "media that the question needs", "List all images in `images` and all videos in `videos`"
        else:
            meaning = "the window of a clip"
            fix = "If it does, name the window's seconds with --field video_start=NAME and --field video_end=NAME"
        raise NeedsSetting(f"its column `{name}` may hold {meaning}. {fix}. To go on without it, add --ignore {name}.")


@functools.lru_cache(1024)
def _find_suspects(unread: frozenset[str], may_be_clip: bool) -> list[str]:
    def is_suspect(name: str) -> bool:
        is_window = may_be_clip and _PART_OF_A_WINDOW.search(name)
        return bool(name in _PART_OF_A_QUESTION or _MORE_MEDIA.fullmatch(name) or is_window)

    return sorted(filter(is_suspect, unread))
