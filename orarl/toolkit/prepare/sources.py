"""Defines the settings of `orarl data prepare`. Each field is a flag, and a key of a mixture file."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, StrictFloat, StrictInt

from orarl.config.validation import Switch, Validated, must, suggest_among
from orarl.errors import OraRLError
from orarl.samples.readers import is_on_the_hub
from orarl.tasks.geometry import Unit
from orarl.toolkit.decimal_marks import Mark

MIN_PIXELS = 4096  # qwen-vl-utils scales a tiny image up to this many.

ALL_SPLITS = "all"

MissingMedia = Literal["stop", "keep", "drop"]
LateSpans = Literal["keep", "trim", "drop"]
OptionNumbers = Literal["from-0", "from-1", "text"]
ClipTimes = Literal["clip", "video"]
Host = Literal["verl", "easyr1"]

_Whole = Annotated[StrictInt, Field(lt=2**32)]
_Count = Annotated[_Whole, Field(ge=0), must("be a whole number from 0 up, below 2^32")]
_Limit = Annotated[_Whole, Field(ge=1), must("be a whole number from 1 up, below 2^32")]
_Frames = Annotated[_Whole, Field(ge=2), must("be a whole number from 2 up, below 2^32")]
_Pixels = Annotated[_Whole, Field(ge=MIN_PIXELS), must(f"be a whole number from {MIN_PIXELS} up, below 2^32")]
_Rate = Annotated[StrictInt | StrictFloat, Field(gt=0, lt=1e6), must("be a number above 0")]
_Names = Annotated[dict[str, str], must("map our names to the file's, as in {question: caption}")]


@dataclass(frozen=True)
class Source(Validated):
    input: Path
    name: str | None = None
    layout: str | None = None
    task: str | None = None
    field: _Names = field(default_factory=dict)
    split: str | None = None
    media_root: Path | None = None
    missing_media: Annotated[MissingMedia, suggest_among(MissingMedia)] = "stop"
    boxes: Annotated[Unit | None, suggest_among(Unit)] = None
    option_numbers: Annotated[OptionNumbers | None, suggest_among(OptionNumbers)] = None
    late_spans: Annotated[LateSpans, suggest_among(LateSpans)] = "trim"
    quota: _Limit | None = None
    fps: _Rate | None = None
    max_frames: _Frames = 128
    frame_pixels: _Pixels = 128 * 32 * 32
    image_pixels: _Pixels = 1024 * 32 * 32
    decimal_mark: Annotated[Mark | None, suggest_among(Mark)] = None
    clip_times: Annotated[ClipTimes | None, suggest_among(ClipTimes)] = None
    ignore: Annotated[tuple[str, ...], must("list the names of columns, as in [hint]")] = ()
    template: str | None = None
    system: str | None = None
    instruction: str | None = None
    answer_format: str | None = None
    labels: Annotated[tuple[str, ...], must("list texts, as in [spam, 'no', '1']")] = ()
    subset: str | None = None
    skip_media: Switch = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.answer_format is not None and self.answer_format.count("{answer}") != 1:
            raise OraRLError("answer_format needs one {answer} in the answer's place, as in 'Answer: {answer}'.")
        if not (os.path.exists(self.input) or is_on_the_hub(self.input)):  # Path.exists raises on a long name.
            raise OraRLError(f"{self.input} does not exist.")
        if self.media_root is not None and not os.path.isdir(self.media_root) and self.missing_media == "stop":
            raise OraRLError(f"The media root {self.media_root} is not a folder.")

    @property
    def root(self) -> Path:
        folder = self.input if self.input.is_dir() else self.input.parent if self.input.exists() else Path()
        return self.media_root or folder


@dataclass(frozen=True)
class Mixture(Validated):
    sources: tuple[Source, ...]
    benchmarks: tuple[Source, ...] = ()
    seed: _Count = 0
    held_out: _Count = 0
    max_per_media: _Limit | None = None
    allow_shortfall: Switch = False
    trainer: Annotated[Host, suggest_among(Host)] = "verl"  # The output has this host's layout.
