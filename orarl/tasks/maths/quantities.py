"""Reads a whole answer as an exact number, and tells a unit from words that would change the number.

The functions take text that `spelling.respell` wrote.
"""

import re
from fractions import Fraction
from typing import NamedTuple

from orarl.tasks.numbers import UNSIGNED

THOUSANDS = r"[1-9][0-9]{0,2}(?:(?:,[0-9]{3})+|(?: [0-9]{3})+|(?:'[0-9]{3})+)(?![0-9])"
PERCENT = "%"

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

# The first spelling of each unit names it. A single letter is a unit only as upright text, since it may be a variable.
_UNITS = """
    %,percent,pct degree,deg,\\circ,度 radian,rad am,a.m pm,p.m dollar,usd cent euro 元
    mm,millimeter,millimetre,毫米 cm,centimeter,centimetre,厘米 m,meter,metre,米 km,kilometer,kilometre,千米 nm dm
    inch,inche,in foot,feet,ft yard,yd mile,mi mg,milligram g,gram,克 kg,kilogram,千克 pound,lb,lbs ounce,oz
    ml,milliliter,millilitre l,liter,litre ms,millisecond s,second,sec,秒 min,minute,分钟 h,hour,hr,小时 day,天 week
    month year,yr mph hz khz mhz ev kev mev pa kpa kj kw mol sq
"""
_UNIT_NAMES = {spelling: unit.partition(",")[0] for unit in _UNITS.split() for spelling in unit.split(",")}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6, "crore": 10**7}
_SCALES |= {"billion": 10**9, "trillion": 10**12, "万": 10**4, "亿": 10**8}
_CHANGES_A_VALUE = re.compile(
    rf"(?:{'|'.join(_SCALES)}|[a-z]+illion|[a-z]+teen|twenty|thirty|forty|fifty|sixty|seventy|eighty|ninety|one|two"
    r"|three|four|five|six|seven|eight|nine|ten|eleven|twelve|half|halve|third|fourth|fifth|eighth|ninth|squared|cubed"
    r"|factorial|plus|minus|over|divided|pi|sqrt|root|ln|log|sin|cos|tan|exp|mod|or|and|to|but|not|maybe|least|most|k"
    r"|mn|bn|wrong|incorrect|.*[或到至不百半].*)(?:s|ths?)?"
)
_UPRIGHT = r"\\text\{[^{}0-9]*\}"
_EXPONENT = r"\^ ?(?:[23]|\{ ?-?[1-3] ?\})"
_UNIT_WORD = (
    rf"%|\^\\circ(?: ?[CF](?![A-Za-z]))?|(?:\\mu ?)?{_UPRIGHT}|\([a-z ]{{3,30}}\)|[ap]\.m\.?"
    r"|[A-Za-z]{1,30}(?![A-Za-z])|[\u4e00-\u9fff]{1,5}(?![\u4e00-\u9fff])"
)
_AFTER_AN_AMOUNT = r"(?:(?<=[0-9})])|(?<=\\pi))"
_UNIT = re.compile(rf"{_AFTER_AN_AMOUNT}(?: ?(?:{_UNIT_WORD})(?:{_EXPONENT})?(?: ?(?:/|\\cdot)(?=.))?){{1,5}}\Z")
_WORD = re.compile(r"%|\\circ|[ap]\.m|[^\W\d_]+")
_OF_AN_ANGLE = re.compile(r"\\(?:sin|cos|tan|cot|sec|csc)")
_LAST_CHARACTERS = 120  # A unit is sought only among these.


class Measured(NamedTuple):
    amount: str  # a number or an expression
    scale: int  # 1000 for `9 thousand`
    unit: str  # the first of its words that the table of units knows, or empty text


def split_unit(answer: str, letters_are_units: bool = False) -> Measured:
    """Take the unit off an answer: `2\\pi \\text{ cm}` and `72 clips` have one, and `8t` and `42 or more` have none."""
    match = _UNIT.search(answer, max(len(answer) - _LAST_CHARACTERS, 1))
    if match is None or (r"\circ" in match[0] and _OF_AN_ANGLE.search(answer)):
        return Measured(answer, 1, "")
    amount, tail = answer[: match.start()].strip(), match[0]
    words = _WORD.findall(re.sub(r"\\text|\\cdot|\\mu", " ", tail).lower())
    scale = _SCALES.get(words[0], 1) if words else 1
    words = words[1:] if scale > 1 else words
    is_kelvin = r"\text" in tail and "K" in tail
    if any(_CHANGES_A_VALUE.fullmatch(word) and not (word == "k" and is_kelvin) for word in words):
        return Measured(answer, 1, "")
    # Letters in italics are variables, unless they follow a plain number and spell a unit or a word.
    italics = re.sub(rf"{_UPRIGHT}|\^\\circ(?: ?[CF])?|\\cdot|\\mu|%", " ", tail)
    if letters := _WORD.findall(italics.lower()):
        is_word = (len(letters[0]) > 2 and tail[0] in " (") or not letters[0].isascii()
        is_unit = _name(letters[0]) != "" and (letters_are_units or len(letters[0]) > 1 or letters[1:] == ["s"])
        if not (is_word or is_unit) or "times" in letters[:-1] or read_exact(amount) is None:
            return Measured(answer, 1, "")
    unit = next(filter(None, map(_name, words)), "")
    return Measured(amount, scale, unit)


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


def _name(word: str) -> str:
    return _UNIT_NAMES.get(word) or (len(word) > 2 and _UNIT_NAMES.get(word.removesuffix("s"))) or ""
