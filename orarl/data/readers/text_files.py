"""Opens users' text files as streams, and shows how much of a file has been read."""

import contextlib
import io
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from orarl.errors import OraRLError

MAX_RECORD = 64 << 20  # characters in a line, or in one JSON value that spans lines

Progress = Callable[[float], object]  # is called with the share of the file that has been read


def no_progress(share: float) -> None:
    """Show nothing."""


@contextlib.contextmanager
def show_progress(path: Path) -> Iterator[Progress]:
    interval = 0.1 if os.isatty(2) else 10
    shape = "{l_bar}{bar}| {elapsed}<{remaining}"
    with tqdm(total=1000, desc=path.name, bar_format=shape, delay=0.5, miniters=1, mininterval=interval) as bar:
        yield lambda share: bar.update(round(1000 * share) - bar.n)
        bar.update(1000 - bar.n)


class _ReportingFile(io.FileIO):
    def __init__(self, path: Path, progress: Progress) -> None:
        super().__init__(path)
        self._progress, self._size = progress, max(path.stat().st_size, 1)

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer)
        self._progress(self.tell() / self._size)
        return count


@contextlib.contextmanager
def open_text(path: Path, progress: Progress = no_progress) -> Iterator[TextIO]:
    """Open a file in UTF-8, UTF-16 or UTF-32, with any line ends.

    Other encodings are refused, because they can only be guessed: charset-normalizer reads cp1252's "niño" as "nińo".
    """
    try:
        with io.BufferedReader(_ReportingFile(path, progress), 1 << 18) as content:
            file = io.TextIOWrapper(content, json.detect_encoding(content.peek()))
            try:
                yield file
            except UnicodeError:
                place = f"{path}, line {_first_invalid_line(path, file.encoding)}"
                raise OraRLError(f"{place} is not valid {file.encoding}. Save the file as UTF-8.") from None
    except OSError as error:
        raise unreadable(path, error) from None


def read_lines(path: Path, progress: Progress = no_progress) -> Iterator[str]:
    with open_text(path, progress) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD + 1), ""), 1):
            check_length(path, number, len(line))
            yield line


def check_length(path: Path, line: int, length: int) -> None:
    if length > MAX_RECORD:
        raise OraRLError(f"{path}, line {line}: a record may have at most {MAX_RECORD:,} characters.")


def unreadable(path: Path, error: OSError) -> OraRLError:
    return OraRLError(f"Cannot read {path}: {error.strerror or error}.")


def _first_invalid_line(path: Path, encoding: str) -> int:
    """Find the line for the message, since a UnicodeError only has a position within the decoder's last chunk."""
    line = 1
    with path.open(encoding=encoding, errors="replace") as file:
        while chunk := file.read(1 << 20):
            valid, replacement, _ = chunk.partition("\ufffd")
            line += valid.count("\n")
            if replacement:
                break
    return line
