"""Reads numbers and times as annotators write them, and writes them as responses must."""

import contextlib
import math
import re
from decimal import Decimal
from numbers import Real
from typing import Any

from orarl.errors import OraRLError, excerpt

UNSIGNED = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"

DECIMAL_COMMA = re.compile(r"-?(?:0,[0-9]+|[0-9]+,(?:[0-9]{1,2}|[0-9]{4,}))")  # 1,250 is ambiguous.
_BOTH_MARKS = re.compile(
    r"(?P<whole>-?[0-9]{1,3}(?=(?P<mark>[,.\s']))(?:(?P=mark)[0-9]{3})+)(?!(?P=mark))[.,](?P<decimals>[0-9]+)"
)
_SPACED = re.compile(r"-?[1-9][0-9]{0,2}(?:[\s'][0-9]{3})+")
_CLOCK = re.compile(r"(?:([0-9]{1,4}):(?=[0-5]?[0-9]:))?([0-9]{1,6}):([0-5]?[0-9](?:[.,][0-9]+)?)")
_UNIT = re.compile(r"(?<=[0-9]) ?(?:s|secs?|seconds?)\Z", re.IGNORECASE)


def read_number(value: Any) -> float:
    """Read a finite number, or a text that spells one."""
    if type(value) in (int, float) or (isinstance(value, Real | Decimal | str) and not isinstance(value, bool)):
        try:
            number = float(with_decimal_point(value) if isinstance(value, str) else value)
            if math.isfinite(number) and not (isinstance(value, str) and "_" in value):  # Python reads 1_2 as 12.
                return number
        except (ValueError, OverflowError):
            pass
    raise OraRLError(f"{excerpt(value)} is not a finite number")


def with_decimal_point(text: str) -> str:
    """Rewrite `2,5` as `2.5`, `1,200.5` or `1.200,5` as `1200.5`, and `1 200` as `1200`. Other text stays as it is."""
    if "," in text and DECIMAL_COMMA.fullmatch(text.strip()):
        return text.replace(",", ".")
    if match := _BOTH_MARKS.fullmatch(text.strip()):
        return f"{match['whole'].replace(match['mark'], '')}.{match['decimals']}"
    return without_spaces(text)


def without_spaces(text: str) -> str:
    """Rewrite a whole number whose thousands are set apart by spaces or apostrophes. Other text stays as it is."""
    return re.sub(r"[\s']", "", text) if _SPACED.fullmatch(text.strip()) else text


def read_seconds(value: Any) -> float:
    """Read an annotated time: a number, `12.5s`, `1:05.5` or `0:01:05,500`."""
    if isinstance(value, str):
        value = _UNIT.sub("", value.strip())
        if clock := _CLOCK.fullmatch(value):
            hours, minutes, seconds = (Decimal(part.replace(",", ".")) for part in clock.groups("0"))
            value = 3600 * hours + 60 * minutes + seconds
    if (time := read_number(value)) < 0:
        raise OraRLError(f"{excerpt(value)} is a negative time")
    return time


def read_optional(value: Any) -> float | None:
    """Read a positive field such as `fps`. Return None for what tables hold in its absence: None, NaN, 0 or no text."""
    if value is None or value == "" or value != value:
        return None
    with contextlib.suppress(OraRLError):
        return read_seconds(value) or None
    raise OraRLError(f"{excerpt(value)} is not a positive number")


def write_number(number: float) -> str:
    """Write the shortest decimal without an exponent that reads back as `number`: 10.0 is `10`, and -0.0 is `0`."""
    text = repr(abs(number) if number == 0 else number)
    return (format(Decimal(text), "f") if "e" in text else text).removesuffix(".0")
