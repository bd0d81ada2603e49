"""Reads a whole answer, as `spelling.respell` wrote it, as an exact number."""

import re
from fractions import Fraction

from orarl.tasks.numbers import UNSIGNED

THOUSANDS = r"[1-9][0-9]{0,2}(?:(?:,[0-9]{3})+|(?: [0-9]{3})+|(?:'[0-9]{3})+)(?![0-9])"

_DIGITS = rf"(?:{THOUSANDS}(?:\.[0-9]*)?|{UNSIGNED})"
_POWER = r"10 ?(?:\^|\*\*) ?[{(]? ?([-+]? ?[0-9]{1,3}) ?[})]?"
_DECIMAL = re.compile(rf"({_DIGITS})(?:[eE]([-+]?[0-9]{{1,3}})| ?(?:\\times|\\cdot|[x*]) ?{_POWER})?")
_POWER_ALONE = re.compile(_POWER)
_REPEATING = re.compile(r"([0-9]*)\.([0-9]*) ?\\overline\{([0-9]+)\}")
_FRACTIONS = [
    re.compile(r"(?:([0-9]+) ?)?\\frac ?(\{[^{}]+\}|[0-9]) ?(\{[^{}]+\}|[0-9])"),
    re.compile(r"(?:([0-9]+) (?=[0-9]+/))?([^/x*\\]+)/([^/x*\\]+)"),
]
_LONGEST = 1000  # Reading a longer run of digits takes quadratic time.


def read_exact(amount: str) -> Fraction | None:
    """Return the value of a decimal, a fraction, a mixed number or a power of ten, and None for any other text."""
    if len(amount) > _LONGEST:
        return None
    sign = -1 if amount.startswith("-") else 1
    digits = amount[1:].lstrip() if amount.startswith(("-", "+")) else amount
    if (value := _read_decimal(digits)) is not None:
        return sign * value
    for pattern in _FRACTIONS:
        if match := pattern.fullmatch(digits):
            numerator, denominator = (_read_signed(part.strip("{} ")) for part in match.group(2, 3))
            if numerator is None or not denominator:
                return None
            if match[1] is None:
                return sign * numerator / denominator
            is_proper = 0 < numerator < denominator and numerator.denominator == denominator.denominator == 1
            return sign * (int(match[1]) + numerator / denominator) if is_proper else None
    return None


def _read_signed(text: str) -> Fraction | None:
    value = _read_decimal(text.removeprefix("-"))
    return -value if value and text.startswith("-") else value


def _read_decimal(text: str) -> Fraction | None:
    if match := _DECIMAL.fullmatch(text):
        exponent = int((match[2] or match[3] or "0").replace(" ", ""))
        return Fraction(re.sub("[, ']", "", match[1])) * Fraction(10) ** exponent
    if match := _POWER_ALONE.fullmatch(text):
        return Fraction(10) ** int(match[1].replace(" ", ""))
    if match := _REPEATING.fullmatch(text):
        whole, fixed, period = match.groups()
        return Fraction(f"0{whole}.{fixed}") + Fraction(int(period), (10 ** len(period) - 1) * 10 ** len(fixed))
    return None
