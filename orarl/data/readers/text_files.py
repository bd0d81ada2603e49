"""Opens users' text files as streams."""

import contextlib
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from orarl.errors import OraRLError

MAX_RECORD = 64 << 20  # characters in a line, or in one JSON value that spans lines

# A progress bar appears only when reading takes a while.
PROGRESS_BAR: dict[str, Any] = {"delay": 0.5, "mininterval": 0.1 if os.isatty(2) else 10}


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a file in UTF-8, UTF-16 or UTF-32, with any line ends.

    Other encodings are refused, because they can only be guessed: charset-normalizer reads cp1252's "niño" as "nińo".
    """
    try:
        with (
            path.open("rb", buffering=0) as raw,
            tqdm.wrapattr(raw, "read", path.stat().st_size, desc=path.name, **PROGRESS_BAR) as content,
        ):
            file = io.TextIOWrapper(content, json.detect_encoding(raw.read(4)))
            raw.seek(0)
            try:
                yield file
            except UnicodeError:
                place = f"{path}, line {_first_invalid_line(path, file.encoding)}"
                raise OraRLError(f"{place} is not valid {file.encoding}. Save the file as UTF-8.") from None
    except OSError as error:
        raise unreadable(path, error) from None


def read_lines(path: Path) -> Iterator[str]:
    with open_text(path) as file:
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
