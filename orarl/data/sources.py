"""The settings of `orarl data prepare`. Each field is a flag, and a key of a mixture file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orarl.data.boxes import UNITS
from orarl.errors import OraRLError, excerpt, suggest

MIN_PIXELS = 4096  # what qwen-vl-utils scales a tiny image up to
MISSING_MEDIA, LATE_SPANS = ("stop", "keep", "drop"), ("keep", "trim", "drop")
OPTION_NUMBERS = "from-0", "from-1", "text"
TRAINERS = "verl", "easyr1"


class NeedsSetting(OraRLError):
    """A record shows that a whole source may be misread. That stops the command, where a bad row is only left out."""


@dataclass(frozen=True)
class Source:
    input: Path
    name: str | None = None
    layout: str | None = None
    task: str | None = None
    field: Mapping[str, str] = field(default_factory=dict)  # our name for a field, to the file's
    split: str | None = None
    media_root: Path | None = None
    missing_media: str = "stop"
    boxes: str | None = None
    option_numbers: str | None = None
    late_spans: str = "keep"
    quota: int | None = None
    fps: float | None = None
    max_frames: int = 128
    frame_pixels: int = 128 * 32 * 32
    image_pixels: int = 1024 * 32 * 32

    def __post_init__(self) -> None:
        open_choices = {"boxes": UNITS, "option_numbers": OPTION_NUMBERS}
        for key, choices in {"missing_media": MISSING_MEDIA, "late_spans": LATE_SPANS, **open_choices}.items():
            if (value := getattr(self, key)) not in choices and not (key in open_choices and value is None):
                raise OraRLError(f"{key} cannot be {excerpt(value)}. {suggest(str(value), choices)}")
        for key, least in (("max_frames", 2), ("frame_pixels", MIN_PIXELS), ("image_pixels", MIN_PIXELS)):
            _check_count(key, getattr(self, key), least)
        if self.quota is not None:
            _check_count("quota", self.quota, 1)
        if self.fps is not None and not (type(self.fps) in (int, float) and 0 < self.fps < 1e6):
            raise OraRLError(f"fps must be a number above 0, not {excerpt(self.fps)}.")
        if not (
            isinstance(self.field, Mapping) and all(isinstance(x, str) for x in (*self.field, *self.field.values()))
        ):
            raise OraRLError(f"field must map our names to the file's, as in {{question: caption}}, not {self.field}.")
        if not self.input.exists():
            raise OraRLError(f"{self.input} does not exist.")
        if self.media_root is not None and not self.media_root.is_dir() and self.missing_media == "stop":
            raise OraRLError(f"The media root {self.media_root} is not a folder.")

    @property
    def root(self) -> Path:
        return self.media_root or (self.input if self.input.is_dir() else self.input.parent)


@dataclass(frozen=True)
class Mixture:
    sources: tuple[Source, ...]
    benchmarks: tuple[Source, ...] = ()
    seed: int = 0
    held_out: int = 0
    max_per_media: int | None = None
    allow_shortfall: bool = False
    trainer: str = "verl"  # whose layout the output has

    def __post_init__(self) -> None:
        if not self.sources:
            raise OraRLError("sources must list at least one input.")
        if self.trainer not in TRAINERS:
            raise OraRLError(f"trainer cannot be {excerpt(self.trainer)}. {suggest(str(self.trainer), TRAINERS)}")
        _check_count("seed", self.seed, 0)
        _check_count("held_out", self.held_out, 0)
        if self.max_per_media is not None:
            _check_count("max_per_media", self.max_per_media, 1)
        if not isinstance(self.allow_shortfall, bool):
            raise OraRLError(f"allow_shortfall must be true or false, not {excerpt(self.allow_shortfall)}.")


def _check_count(key: str, value: Any, least: int) -> None:
    if type(value) is not int or not least <= value < 2**32:
        raise OraRLError(f"{key} must be a whole number from {least} up, below 2^32, not {excerpt(value)}.")
