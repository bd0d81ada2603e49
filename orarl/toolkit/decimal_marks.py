"""Settles what a comma or a point means in a number such as `4,125` or `1.300`, from the rest of its table."""

import functools
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

from orarl.errors import NeedsSetting
from orarl.samples.readers import TABLES, find_header, find_suffix, read_records
from orarl.samples.records import field_name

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
        self.can_change = find_suffix(path) in TABLES or given is not None  # Other files do not depend on a locale.

    def respell(self, value: Any, may_be_list: bool) -> Any:
        """Return a number with a decimal point, or any other value as it is. In maths, `2,5` may also be a list."""
        text, unit = _split_unit(value) if self.can_change else ("", "")
        if not (("," in text or "." in text) and _WITH_COMMA.fullmatch(text)):
            return value
        is_either = _EITHER.fullmatch(text) is not None
        may_be_list &= not is_either and re.fullmatch("-?[0-9]+,[0-9]+", text) is not None
        mark = self._given or (self._find_mark(text, may_be_list) if is_either or may_be_list else "comma")
        if mark == "comma":
            return re.sub(r"[.\s']", "", text).replace(",", ".") + unit
        is_respelt = mark == "point" and (is_either or may_be_list)
        return text.replace(",", ", " if may_be_list else "") + unit if is_respelt else value

    def _find_mark(self, text: str, may_be_list: bool) -> Mark | None:
        """Return the mark that the table shows. Where a table of commas shows none, leave the number to its task."""
        has_semicolons, shows_points, shows_commas = self._evidence
        if may_be_list and (shows_points or not has_semicolons):  # A list such as `2,5` is no evidence by itself.
            raise NeedsSetting(f"{text} may be one number or a list of two. {_SAY_MARK}")
        if (shows_points and "." in text) or (shows_points != shows_commas and (has_semicolons or "," in text)):
            return "point" if shows_points else "comma"
        if has_semicolons or (shows_commas and "." in text):
            raise NeedsSetting(f"{text} may have decimals or thousands, and the file does not show which. {_SAY_MARK}")
        return None

    @functools.cached_property
    def _evidence(self) -> tuple[bool, bool, bool]:
        """Whether semicolons separate the cells, as beside decimal commas, and whether a number needs either mark."""
        cells = (cell for record in read_records(self._path, self._header) for cell in (record.value or {}).items())
        numbers = filter(None, (_split_unit(cell)[0] for name, cell in cells if field_name(name) in self._fields))
        fits = {(bool(_WITH_POINT.fullmatch(number)), bool(_WITH_COMMA.fullmatch(number))) for number in numbers}
        return find_header(self._path, self._header)[1] == ";", (True, False) in fits, (False, True) in fits


def _split_unit(cell: Any) -> tuple[str, str]:
    """Return a cell's number and the text without digits that follows it. Any other cell gives no number."""
    match = isinstance(cell, str) and len(cell) < 40 and _NUMBER_AND_UNIT.fullmatch(cell.strip().replace("\u2212", "-"))
    return (match[1], match[2]) if match else ("", "")
