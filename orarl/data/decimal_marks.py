"""Settles what a comma or a point means in a number such as `4,125` or `1.300`, from the rest of its table."""

import functools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Literal

from orarl.data.readers import is_table, read_records
from orarl.data.readers.csv_files import find_delimiter
from orarl.data.records import field_name
from orarl.errors import NeedsSetting

Mark = Literal["point", "comma"]

_EITHER = re.compile(r"-?[1-9][0-9]{0,2}[.,][0-9]{3}")
_WITH_COMMA = re.compile(r"-?(?:[0-9]+|[1-9][0-9]{0,2}(?:[.\s'][0-9]{3})+)(?:,[0-9]+(?:[eE][-+]?[0-9]+)?)?")
_WITH_POINT = re.compile(r"-?(?:[0-9]*|[1-9][0-9]{0,2}(?:[,\s'][0-9]{3})+)(?:\.[0-9]+(?:[eE][-+]?[0-9]+)?)?")
_NUMBER_AND_UNIT = re.compile(r"(-?[0-9.][0-9.,\s']*(?<=[0-9])(?:[eE][-+]?[0-9]+)?)([^0-9]*)")
_SAY_MARK = "Say which mark the decimals have: --decimal-mark comma or point."


class DecimalMarks:
    def __init__(self, path: Path, header: Collection[str], fields: Collection[str], given: Mark | None) -> None:
        """`header` finds a table's first row, as for `read_records`. The cells of `fields` are the evidence."""
        self._path, self._header, self._fields, self._given = path, header, fields, given
        self.can_change = is_table(path) or given is not None  # Other files do not depend on a locale.

    def respell(self, value: Any, may_be_list: bool) -> Any:
        """Return a number with a decimal point, or any other value as it is. In maths, `2,5` may also be a list."""
        if not (self.can_change and isinstance(value, str) and len(value) < 40 and ("," in value or "." in value)):
            return value
        text, unit = _split_unit(value)
        if not _WITH_COMMA.fullmatch(text) or text.lstrip("-").isdecimal():
            return value
        is_either = _EITHER.fullmatch(text) is not None
        may_be_list &= not is_either and re.fullmatch("-?[0-9]+,[0-9]+", text) is not None
        mark = self._given or (self._find_mark(text, may_be_list) if is_either or may_be_list else "comma")
        if mark == "comma":
            return re.sub(r"[.\s']", "", text).replace(",", ".") + unit
        if mark == "point" and (is_either or may_be_list):
            return text.replace(",", ", " if may_be_list else "") + unit
        return value

    def _find_mark(self, text: str, may_be_list: bool) -> Mark | None:
        """Return the mark that the table shows. Where a table of commas shows none, leave the number to its task."""
        if may_be_list:  # A list such as `2,5` is no evidence by itself.
            if self._has_semicolons and not self._shows_points:
                return "comma"
            raise NeedsSetting(f"{text} may be one number or a list of two. {_SAY_MARK}")
        if self._shows_points and "." in text:
            return "point"
        if self._shows_points != self._shows_commas and (self._has_semicolons or "," in text):
            return "point" if self._shows_points else "comma"
        if self._has_semicolons or (self._shows_commas and "." in text):
            raise NeedsSetting(f"{text} may have decimals or thousands, and the file does not show which. {_SAY_MARK}")
        return None

    @functools.cached_property
    def _has_semicolons(self) -> bool:
        """Spreadsheets separate cells with semicolons where the comma marks decimals."""
        return find_delimiter(self._path, self._header) == ";"

    @functools.cached_property
    def _shows_points(self) -> bool:
        return any(_WITH_POINT.fullmatch(cell) and not _WITH_COMMA.fullmatch(cell) for cell in self._read_cells())

    @functools.cached_property
    def _shows_commas(self) -> bool:
        return any(_WITH_COMMA.fullmatch(cell) and not _WITH_POINT.fullmatch(cell) for cell in self._read_cells())

    def _read_cells(self) -> Iterator[str]:
        for record in read_records(self._path, self._header):
            cells = (record.value or {}).items()
            numbers = (cell for name, cell in cells if 0 < len(cell) < 40 and field_name(name) in self._fields)
            yield from filter(None, (_split_unit(cell)[0] for cell in numbers))


def _split_unit(cell: str) -> tuple[str, str]:
    """Return a cell's number and the text without digits that follows it. Any other cell gives no number."""
    match = _NUMBER_AND_UNIT.fullmatch(cell.strip().replace("\u2212", "-"))
    return (match[1], match[2]) if match else ("", cell)
