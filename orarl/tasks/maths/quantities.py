"""Reads an answer as an exact number, and takes off its unit.

A unit is told from variables and from words that would change the number. The functions take text that
`spelling.respell` wrote.
"""

import re
from fractions import Fraction
from typing import NamedTuple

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
_PERCENT = "%"

# The first spelling of each unit names it. These are matched in any letter case, and also in the plural.
_SPELLINGS = """
    %,percent,pct degree,deg,\\circ,度 radian,rad am,a.m pm,p.m bc ad dollar,usd cent euro 元 C,celsius F,fahrenheit
    mm,millimeter,millimetre,毫米 cm,centimeter,centimetre,厘米 m,meter,metre,米 km,kilometer,kilometre,千米
    inch,inche,in foot,feet,ft yard,yd mile,mi mg,milligram g,gram,克 kg,kilogram,千克 pound,lb ounce,oz
    ml,milliliter,millilitre l,liter,litre ms,millisecond s,second,sec,秒 min,minute,分钟 h,hour,hr,小时 day,天 week
    month year,yr mph J,joule N,newton W,watt V,volt K,kelvin
"""
_NAMES = {spelling: unit.partition(",")[0] for unit in _SPELLINGS.split() for spelling in unit.split(",")}
_SYMBOL = re.compile(r"(?:[kMGmcdn]|\\mu ?)?(?:[mgsNJWVACLKTFH]|Hz|Pa|eV|mol|\\Omega)|\\AA|h|l")
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6, "crore": 10**7}
_SCALES |= {"billion": 10**9, "trillion": 10**12, "万": 10**4, "亿": 10**8}
_POWERS = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}
_SHORT_WORDS = ("of", "a", "an", "on", "at", "to")  # These may follow another word.
_CHANGES_A_VALUE = re.compile(
    rf"(?:{'|'.join(_SCALES)}|[a-z]+illion|[a-z]+teen|twenty|thirty|forty|fifty|sixty|seventy|eighty|ninety|zero|one"
    r"|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|half|halve|third|fourth|fifth|eighth|ninth|squared"
    r"|cubed|factorial|plus|minus|over|divided|sqrt|root|log|sin|cos|tan|exp|mod|and|but|not|maybe|least|most|wrong"
    r"|incorrect|impossible|mio|mrd|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
    r"|.*[或到至不以百千万亿半].*)(?:s|ths?)?"
)

_EXPONENT = r"\^ ?(?:-?[1-3]|\{ ?-?[1-3] ?\})"
_UPRIGHT = rf"\\text\{{(?:[^\W\d_]|[ ./()\\%-]|{_EXPONENT})*\}}"
_PART = (
    rf"%|\^\\circ|\\(?:Omega|AA)|(?:\\mu ?)?{_UPRIGHT}|\([a-z ]{{3,30}}\)|[ap]\.m\.?"
    r"|[A-Za-z\u00e0-\u00f6]{1,30}(?![A-Za-z\u00e0-\u00f6])|[\u4e00-\u9fff]{1,5}(?![\u4e00-\u9fff])"
)
_AFTER_AN_AMOUNT = r"(?:(?<=[0-9})])|(?<=\\pi))"
_TAIL = re.compile(rf"{_AFTER_AN_AMOUNT}(?: ?(?:{_PART})(?:{_EXPONENT})?(?: ?(?:/|\\cdot)(?=.))?){{1,5}}\Z")
_TOKEN = re.compile(rf"(%|/|\\circ|\\AA|[ap]\.m|(?:\\mu ?|[kM])?\\Omega|(?:\\mu ?)?[^\W\d_]+)({_EXPONENT})?")
_OF_AN_ANGLE = re.compile(r"\\(?:sin|cos|tan|cot|sec|csc)")
_LAST_CHARACTERS = 120  # A unit is sought only among these.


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


class Measured(NamedTuple):
    amount: str  # a number or an expression
    scale: int = 1  # 1000 for `9 thousand`
    units: frozenset[tuple[str, int]] = frozenset()  # each with its power, so m/s is (m, 1) and (s, -1)
    words: frozenset[str] = frozenset()  # the first four letters of each other word, as in `72 paper clips`

    @property
    def is_percentage(self) -> bool:
        return (_PERCENT, 1) in self.units

    def conflicts_with(self, other: "Measured") -> bool:
        """Return whether both name what they measure, and differ in it. Either may say less than the other."""
        has_other_words = bool(self.words and other.words) and self.words.isdisjoint(other.words)
        return has_other_words or not (self.units <= other.units or other.units <= self.units)


def split_unit(answer: str, has_variables: bool = True) -> Measured:
    """Take the unit off an answer: `2\\pi \\text{ cm}` and `72 clips` have one, and `8t` and `42 or more` have none."""
    match = _TAIL.search(answer, max(len(answer) - _LAST_CHARACTERS, 1))
    if match is None or (r"\circ" in match[0] and _OF_AN_ANGLE.search(answer)):
        return Measured(answer)
    amount, tail = answer[: match.start()].strip(), match[0]
    if has_variables and _may_be_variables(amount, tail):
        return Measured(answer)
    return _read_tail(amount, tail) or Measured(answer)


def is_word(letters: str) -> bool:
    """Tell a word from a product of variables: `cat` is one, and `mgh`, `abc` and `nRT` are not."""
    if not letters.isascii():
        return True
    is_cased_like_one = letters[1:].islower() or letters.isupper()
    has_vowel = re.search("[aeiou]", letters.lower()) is not None
    return len(letters) > 2 and is_cased_like_one and has_vowel and letters not in "abcdefghijklmnopqrstuvwxyz"


def _may_be_variables(amount: str, tail: str) -> bool:
    """Return whether the tail starts with letters in italics that the amount may be multiplied by."""
    if not (italics := re.match(r"( ?)([A-Za-z.]+)(.*)", tail)):
        return False
    space, letters, rest = italics.groups()
    if letters.lower() in ("cm", "km", "kg", "mm", "ml") or (space and is_word(letters) and _name(letters)):
        return False
    is_plain = r"\frac" not in amount and (":" in amount or read_exact(amount) is not None)
    if is_word(letters):
        return not (space and read_exact(amount) is not None)
    return not (is_plain and (space or ":" in amount) and letters != "mg" and not re.match(" [A-Za-z]{1,2}\\b", rest))


def _read_tail(amount: str, tail: str) -> Measured | None:
    """Return the amount with what the tail says of it, or None if the tail holds anything but units and plain words."""
    tokens = _TOKEN.findall(re.sub(r"\\text\{|\\cdot|(?<![0-9])\}", " ", tail).replace(" ^", "^"))
    scale = _SCALES.get(tokens[0][0].lower(), 1) if tokens else 1
    units, words, sign, power = set(), set(), 1, 1
    for place, (word, exponent) in enumerate(tokens[1:] if scale > 1 else tokens):
        if word in ("/", "per"):
            sign = -1
        elif word.lower() in _POWERS:
            power = _POWERS[word.lower()]
        elif name := _name(word):
            units.add((name, sign * power * int(re.sub(r"[^-0-9]", "", exponent) or 1)))
            power = 1
        elif _CHANGES_A_VALUE.fullmatch(word.lower()) or (word == "times" and place < len(tokens) - 1):
            return None
        elif is_word(word):
            words.add(word.lower().removesuffix("s")[:4])
        elif not (place and word in _SHORT_WORDS):
            return None
    return Measured(amount, scale, frozenset(units), frozenset(words))


def _name(word: str) -> str:
    if _SYMBOL.fullmatch(word):
        return word.replace(" ", "").replace("L", "l")
    lower = word.lower()
    if len(word) == 1 and word.isascii() and word != _PERCENT:  # Any other single letter is a variable.
        return ""
    return _NAMES.get(lower) or (len(word) > 2 and _NAMES.get(lower.removesuffix("s"))) or ""
