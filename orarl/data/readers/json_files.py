"""Streams the records of JSON and JSON Lines: objects on a line each or indented, or arrays of them.

The standard library parses each value. ijson does not serve, because it reports no line for a record, cannot go on
after a broken line, and refuses the NaN that Python writes for an empty cell.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from orarl.data.readers.text_files import check_length, open_text
from orarl.data.records import Record
from orarl.errors import OraRLError
from orarl.tasks.annotations import MAX_DEPTH, MAX_ITEMS, count_items, is_deeper_than

_CHUNK = 1 << 16
_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # Files joined with `cat` keep their byte order marks.
_DECODER = json.JSONDecoder()


def read_json(path: Path) -> Iterator[Record]:
    """Yield a broken line of JSON Lines as a record with an error. Elsewhere raise, since the next record is lost."""
    with open_text(path) as file:
        scanner = _Scanner(path, file)
        while scanner.peek():
            line, has_objects = scanner.line, False
            try:
                for record in _read_value_or_items(scanner):
                    has_objects |= isinstance(record.value, dict)
                    yield record
            except _InvalidJson as error:
                if has_objects or path.suffix.lower() == ".json":
                    raise
                yield Record(line, error.place, None, error.reason)
                if scanner.line == line:
                    scanner.skip_line()


def _read_value_or_items(scanner: "_Scanner") -> Iterator[Record]:
    first_line, number = scanner.line, 0
    if not scanner.take("["):
        yield Record(first_line, f"line {first_line}", scanner.read_value())
        return
    while not scanner.take("]"):
        if number and not scanner.take(","):
            raise _InvalidJson(scanner.path, first_line, scanner.line, "Expecting ',' or ']'")
        scanner.peek()
        number += 1
        line = scanner.line
        place = f"item {number} of the array on line {line}" if line == first_line else f"line {line}, item {number}"
        yield Record(line, place, scanner.read_value())


class _InvalidJson(OraRLError):
    def __init__(self, path: Path, first: int, last: int, problem: str) -> None:
        self.place = f"line {first}" if first == last else f"lines {first} to {last}"
        self.reason = f"this is not valid JSON ({problem})"
        super().__init__(f"{path}, {self.place}: {self.reason}.")


class _Scanner:
    """A position in a file, of which only the text of about one value is in memory."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self.path = path
        self._file = file
        self.line = 1
        self._text = ""
        self._position = 0

    def peek(self) -> str:
        """Skip white space, and return the next character, or "" at the end of the file."""
        while not (found := _NOT_SPACE.search(self._text, self._position)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        """Skip `character` if it comes next, and return whether it did."""
        if is_next := self.peek() == character:
            self._position += 1
        return is_next

    def skip_line(self) -> None:
        while (end := self._text.find("\n", self._position)) < 0 and self._read_more():
            pass
        self._advance(end if end >= 0 else len(self._text))

    def read_value(self) -> Any:
        try:
            value, end = self._decode()
            self._check_size(end)
            brackets = self._text.count("[", self._position, end) + self._text.count("{", self._position, end)
            too_deep = brackets > MAX_DEPTH and is_deeper_than(MAX_DEPTH, value)
        except RecursionError:
            too_deep = True
        if too_deep:
            raise OraRLError(f"{self.path}, line {self.line}: JSON may be nested at most {MAX_DEPTH} deep.")
        self._advance(end)
        return value

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                return _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                may_be_cut = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                last_line = self.line + self._text.count("\n", self._position, error.pos)
                if not (may_be_cut and self._read_more()):
                    raise _InvalidJson(self.path, self.line, last_line, error.msg.removesuffix(" at")) from None
            except ValueError:
                raise _InvalidJson(self.path, self.line, self.line, "a number has too many digits") from None

    def _check_size(self, end: int) -> None:
        """Raise if the value that reaches `end` is too large. An item takes far more memory than its characters."""
        if end - self._position > _CHUNK:
            check_length(self.path, self.line, end - self._position)
            if count_items(self._text, self._position, end) > MAX_ITEMS:
                limit = f"a record may have at most {MAX_ITEMS:,} commas and brackets"
                raise OraRLError(f"{self.path}, line {self.line}: {limit}.")

    def _advance(self, end: int) -> None:
        self.line += self._text.count("\n", self._position, end)
        self._position = end

    def _read_more(self) -> bool:
        """Double the unread text, so that a long value is parsed only a few times. Return False at the file's end."""
        self._check_size(len(self._text))
        unread = self._text[self._position :]
        more = self._file.read(max(_CHUNK, len(unread)))
        self._text, self._position = unread + more, 0
        return bool(more)
