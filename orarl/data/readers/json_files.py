"""JSON and JSON Lines, read a value at a time: objects on a line each or indented, or arrays of them."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from orarl.data.readers import text_files
from orarl.data.readers.text_files import Progress
from orarl.data.records import Record
from orarl.errors import OraRLError

_CHUNK = 1 << 16
_SPACE = re.compile(r"[\s\ufeff]*")  # files joined with `cat` keep their byte order marks
_DECODER = json.JSONDecoder()


def read_json(path: Path, progress: Progress | None = None) -> Iterator[Record]:
    """In a file of lines, a broken line is a row with an error. Elsewhere nothing says where the next row begins."""
    has_lines = path.suffix.lower() != ".json"
    with text_files.open_text(path, progress) as file:
        scanner = _Scanner(path, file)
        while first := scanner.peek():
            line = scanner.line
            has_records = False
            try:
                for row in (
                    _read_array(scanner) if first == "[" else [Record(line, f"line {line}", scanner.read_value())]
                ):
                    has_records |= isinstance(row.value, dict)
                    yield row
            except _Invalid as error:
                if has_records or not has_lines:
                    raise
                yield Record(line, error.place, None, error.reason)
                if scanner.line == line:
                    scanner.skip_line()


def _read_array(scanner: "_Scanner") -> Iterator[Record]:
    first_line, number = scanner.line, 0
    scanner.skip_mark()
    while (mark := scanner.peek()) != "]":
        if number:
            if mark != ",":
                raise _Invalid(scanner.path, first_line, scanner.line, "Expecting ',' or ']'")
            scanner.skip_mark()
            scanner.peek()
        number, line = number + 1, scanner.line
        place = f"item {number} of the array on line {line}" if line == first_line else f"line {line}, item {number}"
        yield Record(line, place, scanner.read_value())
    scanner.skip_mark()


class _Invalid(OraRLError):
    def __init__(self, path: Path, first: int, last: int, problem: str) -> None:
        self.place = f"line {first}" if first == last else f"lines {first} to {last}"
        self.reason = f"this is not valid JSON ({problem})"
        super().__init__(f"{path}, {self.place}: {self.reason}.")


class _Scanner:
    def __init__(self, path: Path, file: TextIO) -> None:
        self.path, self.line = path, 1
        self._file, self._text, self._at = file, "", 0

    def peek(self) -> str:
        """Pass any white space. Returns the next character, or nothing at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip_mark(self) -> None:
        self._at += 1

    def skip_line(self) -> None:
        while (end := self._text.find("\n", self._at)) < 0 and self._read_more():
            pass
        self._advance(end if end >= 0 else len(self._text))

    def read_value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                may_be_cut = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                last = self.line + self._text.count("\n", self._at, error.pos)
                if not (may_be_cut and self._read_more()):
                    raise _Invalid(self.path, self.line, last, error.msg.removesuffix(" at")) from None
            except RecursionError:
                raise self._too_deep() from None
            except ValueError:
                raise _Invalid(self.path, self.line, self.line, "a number has too many digits") from None
        if end - self._at > text_files.MAX_RECORD:
            raise text_files.too_long(self.path, self.line)
        brackets = self._text.count("[", self._at, end) + self._text.count("{", self._at, end)
        if brackets > text_files.MAX_DEPTH and _is_too_deep(value):
            raise self._too_deep()
        self._advance(end)
        return value

    def _advance(self, end: int) -> None:
        self.line += self._text.count("\n", self._at, end)
        self._at = end

    def _drop_read_text(self) -> None:
        self._text, self._at = self._text[self._at :], 0

    def _read_more(self) -> bool:
        """Doubles what it holds, so that a long value is parsed only a few times."""
        self._drop_read_text()
        if len(self._text) > text_files.MAX_RECORD:
            raise text_files.too_long(self.path, self.line)
        more = self._file.read(min(max(_CHUNK, len(self._text)), text_files.MAX_RECORD + 1 - len(self._text)))
        self._text += more
        return bool(more)

    def _too_deep(self) -> OraRLError:
        return OraRLError(f"{self.path}, line {self.line}: JSON may be nested at most {text_files.MAX_DEPTH} deep.")


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, list | dict) else []
    for _ in range(text_files.MAX_DEPTH):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        if not (level := [child for child in children if isinstance(child, list | dict)]):
            return False
    return True
