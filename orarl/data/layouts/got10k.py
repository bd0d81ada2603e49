"""Reads GOT-10k: a folder for each sequence, with its frames, a pixel box for each and, optionally, `absence.label`.

A prompt holds the frame of each second as an image, because a Parquet column cannot mix lists of frames with files.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from orarl.data.media import IMAGE_SUFFIXES, locate, measure
from orarl.data.readers.text_files import PROGRESS_BAR, read_lines
from orarl.data.records import Record, Values
from orarl.data.sources import Source
from orarl.errors import OraRLError
from orarl.tasks.box_units import from_pixels

BOXES, ABSENCE = "groundtruth.txt", "absence.label"
FRAMES_PER_SECOND, SECONDS = 10, 32


def find_sequences(folder: Path) -> list[Path]:
    return sorted(path.parent for pattern in (BOXES, f"*/{BOXES}") for path in folder.glob(pattern))


def read_got10k(source: Source) -> Iterator[Record]:
    folders = find_sequences(source.input)
    for number, folder in enumerate(tqdm(folders, source.input.name, **PROGRESS_BAR), 1):
        try:
            yield Record(number, f"sequence {folder.name}", _read_sequence(folder))
        except OraRLError as error:
            yield Record(number, f"sequence {folder.name}", None, str(error).rstrip("."))


def _read_sequence(folder: Path) -> Values:
    frames = [path.absolute() for path in folder.glob("[!.]*") if path.suffix.lower() in IMAGE_SUFFIXES]
    frames.sort(key=lambda path: (len(path.name), path.name))
    boxes = [re.split(r"[,;\s]+", line) for line in _filled_lines(folder / BOXES)]
    absent = _filled_lines(folder / ABSENCE) if (folder / ABSENCE).exists() else ["0"] * len(boxes)
    if not frames or len(boxes) not in (1, len(frames)) or len(absent) != len(boxes):  # The test set has one box.
        raise OraRLError(f"it has {len(frames)} frames, {len(boxes)} boxes and {len(absent)} absence labels")
    width, height, _ = measure(locate(str(frames[0]), is_video=False))
    shown = range(0, len(frames), FRAMES_PER_SECOND)[: SECONDS + 1]  # the frame of each second
    track = {
        second: from_pixels(boxes[frame], width, height)
        for second, frame in enumerate(shown)
        if 0 < frame < len(boxes) and absent[frame] == "0"
    }
    lines = [f"Second {second}: <image>" for second in range(len(shown))]
    return {
        "question": "\n".join([*lines, f"At second 0 the object is at {from_pixels(boxes[0], width, height)}."]),
        "images": [str(frames[frame]) for frame in shown],
        "answer": {"boxes": track},
        "problem_id": folder.name,
    }


def _filled_lines(path: Path) -> list[str]:
    return [line.strip() for line in read_lines(path) if line.strip()]
