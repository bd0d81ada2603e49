"""Reads a segmentation's COCO masks, and finds the scored frame, its tight box and the points that lie in it."""

import functools
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from orarl.errors import OraRLError, excerpt, import_extra
from orarl.tasks.annotations import read_annotation
from orarl.tasks.geometry import SCALE, Box, Point
from orarl.tasks.numbers import UNSIGNED, read_number, read_optional
from orarl.tasks.task import Extra

_KEYS = ("segmentation_rle", "rle", "mask", "masks")
_NEAR = 3  # A point within this many pixels of the mask counts as inside.
_LONGEST_SIDE = 16384
_RUN = re.compile(r"[P-o]{0,6}[0-O]")  # one run of COCO's compressed counts


@dataclass(frozen=True)
class Mask:
    height: int
    width: int
    counts: str

    def tight_box(self) -> Box | None:
        """Return the box along the outer edges of the mask's pixels, or None if the mask is empty."""
        x, y, width, height = _coco().toBbox(self._rle).tolist()
        if not (width and height):
            return None
        x2, y2 = x + width, y + height
        return x * SCALE / self.width, y * SCALE / self.height, x2 * SCALE / self.width, y2 * SCALE / self.height

    def are_inside(self, points: Sequence[Point]) -> list[bool]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # pycocotools warns under NumPy 2.
            pixels = _coco().decode(self._rle)

        def is_inside(x: float, y: float) -> bool:
            if max(abs(x), abs(y)) > 2 * SCALE:  # The products below could overflow.
                return False
            column, row = round(x * self.width / SCALE), round(y * self.height / SCALE)
            near = pixels[max(row - _NEAR, 0) : row + _NEAR + 1, max(column - _NEAR, 0) : column + _NEAR + 1]
            return 0 <= column < self.width and 0 <= row < self.height and bool(near.any())

        return [is_inside(x, y) for x, y in points]

    @property
    def _rle(self) -> dict[str, Any]:
        return {"size": [self.height, self.width], "counts": self.counts}


@dataclass(frozen=True)
class Masks:
    frames: list[tuple[float, Mask | None]]  # each frame's number and mask, in order. An image has one frame.
    fps: float | None
    seconds: float | None

    def at(self, time: float) -> Mask | None:
        """Return the mask of the frame nearest to `time`. Without `fps`, the frames are spread over the video."""
        if self.fps is None and self.seconds is not None:
            progress = min(max(time / self.seconds, 0), 1)
            return self.frames[round(progress * (len(self.frames) - 1))][1]
        wanted = min(time * (self.fps or 1), max(number for number, _ in self.frames))
        return min(self.frames, key=lambda frame: abs(frame[0] - wanted))[1]


def read_masks(extra_info: Extra) -> Masks | None:
    """Read `segmentation_output`, which holds one RLE or, under a key such as `masks`, one for each frame.

    `{"masks": {"00005": A, "00010": B}}` and `{"frames": [5, 10], "masks": [A, B]}` both give A at frame 5 and B at 10.
    """
    given = extra_info.get("segmentation_output")
    output = read_annotation(given)
    if not output or output != output:  # Only NaN differs from itself.
        return None
    if not isinstance(output, dict):
        raise OraRLError(f"segmentation_output is {excerpt(given)}, and not COCO RLE")
    value = output if "counts" in output else next((output[key] for key in _KEYS if key in output), None)
    order = output["frames"] if isinstance(output.get("frames"), list) else None
    if isinstance(value, list):
        value = dict(zip(map(str, order or range(len(value))), value, strict=True))
    if not (isinstance(value, dict) and value):
        raise OraRLError(f"segmentation_output has no COCO RLE, directly or under {', '.join(_KEYS)}")
    if "counts" in value:
        return Masks([(0, _read_mask(value))], None, None)

    by_number = {_frame_number(key): _read_mask(rle) if rle else None for key, rle in value.items()}
    numbers = [_frame_number(key) for key in order] if order else sorted(by_number)
    videos = read_annotation(extra_info.get("videos"))
    video = videos[0] if isinstance(videos, list) and videos and isinstance(videos[0], dict) else {}
    fps = read_optional(extra_info.get("fps")) or read_optional(video.get("fps"))
    frames = [(number, by_number.get(number)) for number in numbers]
    return Masks(frames, fps, read_optional(extra_info.get("video_second")))


def _frame_number(key: Any) -> float:
    """Return 5 for the keys `5`, `00005` and `frame_00005.jpg`."""
    if not (numbers := re.findall(UNSIGNED, str(key).rpartition("/")[2])):
        raise OraRLError(f"the frame key {excerpt(key)} of segmentation_output has no number")
    return read_number(numbers[-1])


def _read_mask(rle: Any) -> Mask:
    """Read one RLE and check its runs, because pycocotools returns stray memory if they do not cover the image."""
    try:
        height, width = (int(side) for side in rle["size"])
        counts = rle["counts"].decode() if isinstance(rle["counts"], bytes) else rle["counts"]
        runs = _read_runs(counts) if isinstance(counts, str) else tuple(int(run) for run in counts)
    except (KeyError, TypeError, ValueError, OverflowError):
        raise OraRLError(f"{excerpt(rle)} is not COCO RLE, with a `size` and `counts`") from None
    if not 0 < min(height, width) <= max(height, width) <= _LONGEST_SIDE:
        raise OraRLError(f"a mask's sides must be 1 to {_LONGEST_SIDE} pixels, not {height} and {width}")
    if sum(runs) != height * width or min(runs) < 0:
        raise OraRLError(f"a mask's runs cover {sum(runs)} pixels, but its size is {height} by {width}")
    coco = _coco()  # If it is missing, the user learns so before any response is scored.
    if not isinstance(counts, str):
        counts = coco.frPyObjects({"size": [height, width], "counts": list(runs)}, height, width)["counts"].decode()
    return Mask(height, width, counts)


@functools.lru_cache(1024)  # Every response of a group brings the same masks.
def _read_runs(counts: str) -> tuple[int, ...]:
    """Decode COCO's compressed counts, for which pycocotools has no function: `T131O` gives (36, 3, 1, 2).

    Each character holds 5 bits, the lowest first, so `T1` is 4 + 32 * 1. From the fourth run on, the text holds the
    difference from the run two places before, so `O`, which is -1, gives 3 - 1.
    """
    words = _RUN.findall(counts)
    if sum(map(len, words)) != len(counts):
        raise ValueError(counts)
    runs: list[int] = []
    for word in words:
        run = ((ord(word[-1]) - ord("0")) ^ 16) - 16  # The last character is a signed number of 5 bits.
        for character in word[-2::-1]:
            run = 32 * run + ord(character) - ord("P")
        runs.append(run + (runs[-2] if len(runs) > 2 else 0))
    return tuple(runs)


def _coco() -> Any:
    return import_extra("pycocotools.mask", "masks", "Scoring against masks")
