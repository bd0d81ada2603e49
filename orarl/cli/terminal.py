"""Prints tables, and text that came from users' files."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO


def table(header: Sequence[Any], rows: Sequence[Sequence[Any]]) -> Iterator[str]:
    widths = [max(len(str(cell)) for cell in column) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        yield "  ".join(f"{cell!s:<{width}}" for cell, width in zip(row, widths, strict=True)).rstrip()


def show(lines: Iterable[str], file: TextIO | None = None) -> None:
    """Print the lines with their control characters escaped, because a terminal would obey them."""
    text = re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], "\n".join(lines))
    file = file or sys.stdout
    encoding = file.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=file, flush=True)
