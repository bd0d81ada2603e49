"""Works out which of a record's fields are read, and stops at an unread one that would change its meaning."""

import functools
from collections.abc import Sequence

from orarl.data import clips
from orarl.data import record_fields as names
from orarl.data.options import OPTION_FIELDS
from orarl.data.record_fields import IMAGE_FIELDS, VIDEO_FIELDS, Question, first_of
from orarl.data.records import Values
from orarl.data.schema import FORMAT_KEY, NUMBER_FIELDS, TEXT_FIELDS
from orarl.errors import NeedsSetting
from orarl.tasks.placeholders import is_placeholder
from orarl.tasks.registry import FAMILY_FIELDS

_ALWAYS_READ = {*TEXT_FIELDS, *NUMBER_FIELDS, *FAMILY_FIELDS, *names.BODY_FIELDS, "source", "system", "split"}
_ALWAYS_READ |= {FORMAT_KEY, names.QUESTION_NUMBER, "objects", "width", "height"}


def find_unread(values: Values, question: Question, annotation: Sequence[str], read: frozenset[str]) -> frozenset[str]:
    """Return the unread fields. Raise for one that seems to belong to the question, its media or its video's window."""
    traits = bool(question.options), bool(question.images), bool(question.videos)
    unread, suspects = _sort_fields(tuple(values), tuple(annotation), read, *traits)
    for name in suspects:
        text = str(values[name]).strip()
        if is_placeholder(text) or text.lower() in ("true", "false"):
            continue
        if name in names.PARTS_OF_A_QUESTION:
            if text in question.whole_text:
                continue
            meaning, fix = "a part of the question", f"State the question, as in --template '{{{{{name}}}}} ...'"
        elif names.MORE_MEDIA.fullmatch(name):
            meaning, fix = "media that the question needs", "List all images in `images` and all videos in `videos`"
        else:
            meaning = "the window of a clip"
            fix = "If it does, name the window's seconds with --field video_start=NAME and --field video_end=NAME"
        raise NeedsSetting(f"its column `{name}` may hold {meaning}. {fix}. To go on without it, add --ignore {name}.")
    return unread


@functools.lru_cache(1024)
def _sort_fields(
    fields: tuple[str, ...],
    annotation: tuple[str, ...],
    read: frozenset[str],
    options: bool,
    images: bool,
    videos: bool,
) -> tuple[frozenset[str], list[str]]:
    window = set(fields) & set(sum(clips.NAMES, ())) if videos else set()
    used = {first_of(fields, names.QUESTION_FIELDS), *annotation, *window, *OPTION_FIELDS[: None if options else 2]}
    for has_any, synonyms in ((images, IMAGE_FIELDS), (videos, VIDEO_FIELDS)):
        used |= {first_of(fields, (*synonyms, names.ANY_MEDIA))} if has_any else set(synonyms)
    unread = frozenset(fields) - used - _ALWAYS_READ - read
    # Beside an annotation that is spread over columns, a name such as `start_frame` gives that in another unit.
    windows = [name for name in unread if clips.suggests_a_window(name) and ("clip" in name or len(annotation) < 2)]
    others = [name for name in unread if name in names.PARTS_OF_A_QUESTION or names.MORE_MEDIA.fullmatch(name)]
    return unread, sorted(others + (windows if videos and not window else []), reverse=True)
