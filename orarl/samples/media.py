"""Finds images, videos and clips, measures them, and tells whether two are the same.

A clip is the window of a video that a sample shows. Its annotation counts time from the window's start.
"""

import base64
import contextlib
import functools
import hashlib
import io
import os
import re
import stat
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from orarl.errors import OraRLError, import_extra
from orarl.samples.records import is_empty
from orarl.tasks.numbers import read_seconds

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp")
VIDEO_SUFFIXES = (".mp4", ".mkv", ".webm", ".avi", ".mov")
REMOTE = ("http://", "https://")
MARKER = re.compile("<(image|video|audio)>")  # stands in a prompt's text where its media belong
_EMBEDDED = "data:image"
_PIECES, _PIECE_BYTES = 8, 16 << 10  # that a fingerprint reads
START, END = "video_start", "video_end"  # These are qwen-vl-utils' keys in a video's entry.
CLIP_MARK = "orarl_clip"  # With this key true, the frames' times count from the start of the window.
_NO_END = 1e9  # qwen-vl-utils takes a null for a value, and clamps a late end to the video's.

_WINDOW = re.compile(r"(?:\A|_|clip|video)(?:start|end|begin|offset)(?:_|\Z|time|frame|sec)|\A(?:clip|window)\Z")
WINDOW_NAMES = (START, END), ("clip_start", "clip_end")
_NAMES_IN_AN_ENTRY = *WINDOW_NAMES, ("start", "end"), ("start_time", "end_time")


class Media(NamedTuple):
    path: str  # absolute; or a URL, or an embedded image as a data URL
    identity: str  # the same for every name of one file
    size: int | None  # None where it is no file on this machine
    is_video: bool

    @property
    def is_missing(self) -> bool:
        return self.size is None and not self.is_embedded

    @property
    def is_embedded(self) -> bool:
        return self.path.startswith(_EMBEDDED)

    def __str__(self) -> str:
        return "an embedded image" if self.is_embedded else self.path


class Shape(NamedTuple):
    width: int
    height: int
    seconds: float | None


def embed(content: bytes, kind: str = "image") -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def embedded_bytes(path: str) -> bytes:
    return base64.b64decode(path.partition(",")[2])


def locate(path: str, is_video: bool) -> Media:
    if path.startswith((_EMBEDDED, *REMOTE)):
        return Media(path, hashlib.sha256(path.partition(",")[2].encode() or path.encode()).hexdigest(), None, is_video)
    path = os.path.abspath(path.removeprefix("file://"))
    folder, name = os.path.split(path)
    identity, size = f"{_real_folder(folder)}/{name}", None
    with contextlib.suppress(OSError):
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            identity, status = os.path.realpath(path), os.stat(path)
        size = status.st_size if stat.S_ISREG(status.st_mode) else None
    return Media(path, identity, size, is_video)


_real_folder = functools.lru_cache(4096)(os.path.realpath)


class MediaFinder:
    """Finds the file that a record names.

    Under the root `clips`, the video `a` is the first that exists of `clips/a` and `clips/a.mp4`, or another suffix.
    With `searches` it may also lie in a deeper folder, such as `clips/train/a.mkv`.
    """

    def __init__(self, root: Path, searches: bool) -> None:
        self._root = os.path.abspath(root)
        self._searches = searches
        self.find = functools.lru_cache(4096)(self._find)

    def _find(self, name: str, is_video: bool) -> Media:
        if name.startswith(("file://", *REMOTE)):
            return locate(name, is_video)
        path = os.path.join(self._root, os.path.expanduser(name))
        if not (media := locate(path, is_video)).is_missing:
            return media
        path = path.replace("\\", "/")
        suffixes = VIDEO_SUFFIXES if is_video else IMAGE_SUFFIXES
        candidates = [path] if path.lower().endswith(suffixes) else [path + suffix for suffix in suffixes]
        found = [candidate for candidate in candidates if os.path.isfile(candidate)]
        if self._searches and not found:
            found = [file for candidate in candidates for file in self._index.get(os.path.basename(candidate), ())]
            path = candidates[0]
        if len(found) > 1:
            raise OraRLError(f"{name} could be {found[0]} or {found[1]}")
        return locate(found[0] if found else path, is_video)

    @functools.cached_property
    def _index(self) -> dict[str, list[str]]:
        index, seen = defaultdict(list), set()
        for folder, folders, names in os.walk(self._root, followlinks=True):
            if _real_folder(folder) in seen:
                folders.clear()
                continue
            seen.add(_real_folder(folder))
            folders.sort()
            for name in names:
                if name.lower().endswith(IMAGE_SUFFIXES + VIDEO_SUFFIXES):
                    index[name].append(os.path.join(folder, name))
        return index


def file_digest(path: str | Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


@functools.lru_cache(4096)
def _digest_pieces(path: str, size: int) -> str:
    digest = hashlib.blake2b(b"%d" % size)
    try:
        with open(path, "rb", buffering=0) as file:
            for piece in range(_PIECES):
                file.seek(piece * size // _PIECES)
                digest.update(file.read(min(size // _PIECES + 1, _PIECE_BYTES)))
    except OSError as error:
        raise OraRLError(f"{path} cannot be read: {error.strerror}") from None
    return digest.hexdigest()


def fingerprint(media: Media) -> str:
    """Return a digest that copies share. It covers the size and evenly spaced pieces, and so all of a small file."""
    return _digest_pieces(media.identity, media.size) if media.size else media.identity


def measure(media: Media, decodes: bool = False) -> Shape:
    """Read the header. `decodes` also reads the image, or the video's two ends, to find a file that was cut off."""
    module = import_extra("av" if media.is_video else "PIL.Image", "media", "Reading images and videos")
    try:
        return _measure_video(module, media, decodes) if media.is_video else _measure_image(module, media, decodes)
    except Exception as error:  # Decoders raise many kinds of error.
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise OraRLError(f"{media} cannot be read: {reason}") from None


measure_once = functools.lru_cache(1 << 16)(measure)


def _measure_image(pillow: Any, media: Media, decodes: bool) -> Shape:
    file = io.BytesIO(embedded_bytes(media.path)) if media.is_embedded else media.path
    with pillow.open(file) as image:
        if decodes:
            image.load()
        return Shape(image.width, image.height, None)


def _measure_video(av: Any, media: Media, decodes: bool) -> Shape:
    with av.open(media.path) as container:
        if not container.streams.video:
            raise ValueError("it has no video stream")
        stream = container.streams.video[0]
        seconds = float(stream.duration * stream.time_base) if stream.duration else (container.duration or 0) / 1e6
        if (first := next(container.decode(stream), None)) is None:  # Only a frame tells the rotation.
            raise ValueError("it has no frame")
        if decodes:
            container.seek(first.pts + int(seconds / stream.time_base), stream=stream)
            end = max((frame.time - first.time for frame in container.decode(stream)), default=0)
            if stream.duration and end < seconds - max(1, 2 / (stream.average_rate or 1)):
                raise ValueError(f"it should last {seconds:g} s, but its frames end early")
        width, height = (first.height, first.width) if round(first.rotation / 90) % 2 else (first.width, first.height)
        return Shape(width, height, seconds or None)


class Clip(NamedTuple):
    start: float
    end: float

    @property
    def seconds(self) -> float | None:
        return None if self.end == _NO_END else round(self.end - self.start, 6)

    def __str__(self) -> str:
        return f"from {self.start:g} s to {'its end' if self.end == _NO_END else f'{self.end:g} s'}"


WHOLE_VIDEO = Clip(0.0, _NO_END)


def read_clip(values: Mapping[str, Any], names: Any = WINDOW_NAMES) -> Clip:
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
