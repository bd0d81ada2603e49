"""A clip is the window of a video that a sample shows. Its annotation counts time from the window's start."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from orarl.errors import OraRLError
from orarl.tasks.numbers import read_seconds

START, END = "video_start", "video_end"  # These are qwen-vl-utils' keys in a video's entry.
CLIP_MARK = "orarl_clip"  # With this key true, the frames' times count from the start of the window.
NO_END = 1e9  # qwen-vl-utils takes a null for a value, and clamps a late end to the video's.

_WINDOW = re.compile(r"(?:\A|_|clip|video)(?:start|end|begin|offset)(?:_|\Z|time|frame|sec)|\A(?:clip|window)\Z")
_NAMES = (START, END), ("clip_start", "clip_end")
_NAMES_OF_ANY_SPAN = ("start", "end"), ("start_time", "end_time")


class Clip(NamedTuple):
    start: float
    end: float

    @property
    def seconds(self) -> float | None:
        return None if self.end == NO_END else round(self.end - self.start, 6)

    def __str__(self) -> str:
        return f"from {self.start:g} s to {'its end' if self.end == NO_END else f'{self.end:g} s'}"


WHOLE_VIDEO = Clip(0.0, NO_END)


def find_clip_fields(names: Mapping[str, Any], taken: Sequence[str] = ()) -> Sequence[str]:
    """Return the two fields of a window, if the record has them. `taken` are those of its annotation."""
    for pair in _NAMES:
        if pair[0] in names or pair[1] in names:
            return pair
    return next((pair for pair in _NAMES_OF_ANY_SPAN if pair != taken and pair[0] in names and pair[1] in names), ())


def read_clip(values: Mapping[str, Any], fields: Sequence[str]) -> Clip:
    if not fields:
        return WHOLE_VIDEO
    ends = zip(map(values.get, fields), WHOLE_VIDEO, strict=True)
    clip = Clip(*(default if end in (None, "") or end != end else read_seconds(end) for end, default in ends))
    if clip.start >= clip.end:
        raise OraRLError(f"its clip starts at {clip.start:g} s, which is not before its end at {clip.end:g} s")
    return clip


def read_entry(entry: Any) -> Clip:
    """Return the window of a video's entry."""
    if not (isinstance(entry, Mapping) and entry):
        return WHOLE_VIDEO
    given = {name: value for name, value in entry.items() if value is not None}
    fields = find_clip_fields(given)
    if unread := [name for name in given if name not in fields and suggests_a_window(str(name))]:
        raise OraRLError(f"its video has `{unread[0]}`, and a window must be given as `{START}` and `{END}` in seconds")
    return read_clip(given, fields)


def suggests_a_window(name: str) -> bool:
    return _WINDOW.search(name.lower()) is not None


def may_be_any_span(fields: Sequence[str]) -> bool:
    return fields in _NAMES_OF_ANY_SPAN
