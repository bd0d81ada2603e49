"""Splits an answer such as `x = 1/2 = 0.5` into the name that it assigns to, and its other sides."""

import re

from orarl.tasks.maths.spelling import split

_EQUALS = re.compile(r"(?<![<>!])(?<!\\not)(?<!\\not )=")
ABOUT = re.compile(r"\\approx")
_INDEX = re.compile(r"_(?:\{(?:[^{}]|\{[^{}]*\})*\}|\\?\w+)|\^\{?\\prime\}?|'|\\frac\{d[a-z]\}\{d[a-z]\}")
_ARGUMENTS = re.compile(r"(?<=[A-Za-z])\([^()]*\)\Z")
_OPERATION = re.compile(
    r"\\(?:frac|sqrt|pi|[lgn]e|sin|cos|tan|cot|sec|csc|log|ln|exp|cdot|times|div|pm|int|sum)(?![A-Za-z])|[-+*/^|!<>]"
)
_FUNCTION_OR_RELATION = re.compile(r"\\(?:sqrt|pi|[lgn]e|sin|cos|tan|cot|sec|csc|log|ln|exp)(?![A-Za-z])|[<>]")
_LONGEST_NAME = 100


def split_name(text: str, may_be_expression: bool = False) -> tuple[str, list[str]]:
    """Return the name, or empty text, and the other sides. With `may_be_expression`, `m + n` is a name too."""
    first, *others = sides = split(text, _EQUALS)
    if not others:
        first, *others = split(text, ABOUT)
        others = [r"\approx ".join(others)] if others else []
    if others and len(first) <= _LONGEST_NAME and _is_name(first, may_be_expression):
        return first.replace(" ", ""), others
    return "", sides


def _is_name(text: str, may_be_expression: bool) -> bool:
    plain = _ARGUMENTS.sub("", _INDEX.sub(lambda match: "d" if "frac" in match[0] else "", text))
    if not re.search(r"[^\W\d_]", plain) or re.search(r"(?<![\^{])[0-9]", plain):
        return False
    return not (_FUNCTION_OR_RELATION if may_be_expression else _OPERATION).search(plain)
