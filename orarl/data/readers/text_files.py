"""Users' text files as streams, and the limits on what they hold."""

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
MAX_DEPTH = 100  # of JSON's arrays and objects

Progress = Callable[[float], None]  # gets the share of a file that has been read


class _Reporting(io.FileIO):
    progress: Callable[[int], None]

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer)
        self.progress(self.tell())
        return count


@contextlib.contextmanager
def open_text(path: Path, progress: Progress | None = None) -> Iterator[TextIO]:
    """In UTF-8, -16 or -32, with any line ends. Errors in opening and decoding it name the file."""
    try:
        size = max(path.stat().st_size, 1)
        with _Reporting(path) as raw:
            raw.progress = lambda done: None if progress is None else progress(done / size)
            buffer = io.BufferedReader(raw, 1 << 18)
            encoding = json.detect_encoding(buffer.peek(4)[:4])
            try:
                yield io.TextIOWrapper(buffer, encoding)
            except UnicodeError:
                place = f"{path}, line {_first_bad_line(path, encoding)}"
                raise OraRLError(f"{place} is not valid {encoding}. Save the file as UTF-8.") from None
    except OSError as error:
        raise unreadable(path, error) from None


@contextlib.contextmanager
def show_progress(path: Path) -> Iterator[Progress]:
    """A bar for reading one file, on the standard error."""
    shape = "{l_bar}{bar}| {elapsed}<{remaining}"
    with tqdm(
        total=1000, desc=path.name, bar_format=shape, delay=0.5, miniters=1, mininterval=0.1 if os.isatty(2) else 10
    ) as bar:
        yield lambda share: bar.update(round(1000 * share) - bar.n)
        bar.update(1000 - bar.n)


def read_lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD + 1), ""), 1):
        if len(line) > MAX_RECORD:
            raise too_long(path, number)
        yield line


def unreadable(path: Path, error: OSError) -> OraRLError:
    return OraRLError(f"Cannot read {path}: {error.strerror or error}.")


def too_long(path: Path, line: int) -> OraRLError:
    return OraRLError(f"{path}, line {line}: a record may have at most {MAX_RECORD:,} characters.")


def _first_bad_line(path: Path, encoding: str) -> int:
    line = 1
    with path.open(encoding=encoding, errors="replace") as file:
        while chunk := file.read(1 << 20):
            before, bad, _ = chunk.partition("\ufffd")
            line += before.count("\n")
            if bad:
                break
    return line
