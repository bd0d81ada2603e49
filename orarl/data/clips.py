"""A clip is the window of a video that a sample shows. Its annotation counts time from the window's start."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from orarl.data.records import is_empty
from orarl.errors import OraRLError
from orarl.tasks.numbers import read_seconds

START, END = "video_start", "video_end"  # These are qwen-vl-utils' keys in a video's entry.
CLIP_MARK = "orarl_clip"  # With this key true, the frames' times count from the start of the window.
NO_END = 1e9  # qwen-vl-utils takes a null for a value, and clamps a late end to the video's.

_WINDOW = re.compile(r"(?:\A|_|clip|video)(?:start|end|begin|offset)(?:_|\Z|time|frame|sec)|\A(?:clip|window)\Z")
NAMES = (START, END), ("clip_start", "clip_end")
_NAMES_IN_AN_ENTRY = *NAMES, ("start", "end"), ("start_time", "end_time")


class Clip(NamedTuple):
    start: float
    end: float

    @property
    def seconds(self) -> float | None:
        return None if self.end == NO_END else round(self.end - self.start, 6)

    def __str__(self) -> str:
        return f"from {self.start:g} s to {'its end' if self.end == NO_END else f'{self.end:g} s'}"


WHOLE_VIDEO = Clip(0.0, NO_END)


def read_clip(values: Mapping[str, Any], names: Any = NAMES) -> Clip:
    """Return the window under the first pair of names that the values have."""
    if not (fields := next((pair for pair in names if pair[0] in values or pair[1] in values), None)):
        return WHOLE_VIDEO
    ends = zip(map(values.get, fields), WHOLE_VIDEO, strict=True)
    clip = Clip(*(default if is_empty(end) else read_seconds(end) for end, default in ends))
    if clip.start >= clip.end:
        raise OraRLError(f"its clip starts at {clip.start:g} s, which is not before its end at {clip.end:g} s")
    return clip


def read_entry(entry: Any) -> Clip:
    """Return the window of a video's entry."""
    given = {name: value for name, value in entry.items() if value is not None} if isinstance(entry, Mapping) else {}
    if unread := [name for name in given if suggests_a_window(str(name)) and name not in sum(_NAMES_IN_AN_ENTRY, ())]:
        raise OraRLError(f"its video has `{unread[0]}`, and a window must be given as `{START}` and `{END}` in seconds")
    return read_clip(given, _NAMES_IN_AN_ENTRY)


def suggests_a_window(name: str) -> bool:
    return _WINDOW.search(name.lower()) is not None
