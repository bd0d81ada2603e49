"""Decides whether two maths answers are equal.

Lists, equations, units, words and plain numbers are compared here, because math-verify reads only a part of them: it
takes `42 \\text{ or 43}` and `41 = 42` for 42. Only the expressions that remain go to `symbolic`.
"""

import functools
import re
from collections.abc import Sequence
from decimal import Decimal

from orarl.tasks.maths import symbolic
from orarl.tasks.maths.quantities import PERCENT, THOUSANDS, Measured, read_exact, split_unit
from orarl.tasks.maths.spelling import respell, split, unbracket

_LABELLED = re.compile(r"(?:\(([A-H])\)|([A-H])[.):](?= ))[.:]? ?(.*)|([A-H])")
_EQUALS = re.compile(r"(?<![<>!])=")
_ABOUT = re.compile(r"\\approx")
_JOINT = re.compile(r"[,;] ?(?:or |and )?| (?:or|and) |[或和]")
_COMMA = re.compile("[,;]")
_GROUPED = re.compile(rf"(?<![0-9.,_^]){THOUSANDS}(?!,[0-9])")
_NAME = re.compile(r"(?:\\(?!frac|sqrt|pi\b|[lg]e\b)[A-Za-z]+|[A-Za-z])(?:[A-Za-z' ]|\\[A-Za-z]+|_\w|_?\{[^{}]*\})*")
_ARGUMENTS = re.compile(r"\([^()]*\)\Z")
_CLOCK = re.compile(r"0?([0-9]{1,2}(?::[0-5][0-9]){1,2})")
_IN_BASE = re.compile(r"\(?0*([0-9][0-9A-F]*|[A-F]+[0-9][0-9A-F]*)\)? ?_ ?\{? ?([0-9]+) ?\}?")
_WORDS = re.compile(r"\\text\{[^{}]*\}|[A-Z]{2,}|(?i:yes|no|odd)|(?=.*[^\W\d_]{4})[^\W\d_]+(?:[ -][^\W\d_]+)*")
_SEQUENCE = re.compile("[A-Z]{3,}")  # such as the corners of an angle, whose order matters
_SPARE_SPACE = re.compile(r"(?<![0-9]) | (?![0-9])")
_MOST_LEVELS = 8  # of lists within lists


@functools.lru_cache(4096)  # A group's responses often agree.
def are_equal(truth: str, answer: str) -> bool:
    """Return whether the whole answer means the whole truth. Raise `symbolic.TooSlow` if SymPy cannot tell in time."""
    return truth == answer or _compare_labelled(respell(truth), respell(answer))


def is_number(answer: str) -> bool:
    """Return whether the answer is a plain number, which needs no SymPy."""
    return answer.isdecimal() or read_exact(split_unit(respell(answer)).amount) is not None


def _compare_labelled(truth: str, answer: str) -> bool:
    """An option such as `(B) 72` may be given by its letter, by its value or by both."""
    (true_letter, true_value), (letter, value) = _split_label(truth), _split_label(answer)
    if true_letter and letter:
        if true_letter != letter or not value:
            return true_letter == letter
        if not true_value:  # Nothing can check the value, but it must not name a second option.
            return not re.search(r"(?<![A-Za-z\\])[A-H](?![A-Za-z])", value)
    return bool(true_value and value) and _compare(true_value, value, 0)


def _split_label(text: str) -> tuple[str, str]:
    match = _LABELLED.fullmatch(re.sub(r"\A\\text\{ ?(\(?[A-H](?:[.):][^{}]*)?) ?\}", r"\1", text))
    if match is None or re.match(r"[,;]|(?:or|and) ", match[3] or ""):
        return "", text
    return match[1] or match[2] or match[4], match[3] or ""


def _compare(truth: str, answer: str, level: int) -> bool:
    if _SPARE_SPACE.sub("", truth) == _SPARE_SPACE.sub("", answer):
        return True
    if not truth or not answer or level > _MOST_LEVELS:
        return False
    truths, answers = _split_list(truth), _split_list(answer)
    if len(truths) > 1 or len(answers) > 1:
        true_brackets, inside = unbracket(truth)
        if true_brackets == "()" and len(coordinates := split(inside, _COMMA)) > 1:  # a point, without its brackets
            return _compare_in_order(coordinates, answers, level)
        return _compare_in_any_order(truths, answers, level)
    return _compare_sides(truths[0], answers[0], level)


def _split_list(text: str) -> list[str]:
    """Return the members of `1, 2`, `\\{1, 2\\}`, `1 or 2` or `\\pm 2`. The comma of `1,000` separates nothing."""
    brackets, inside = unbracket(text)
    is_set = brackets in (r"\{\}", "{}") and not re.search(r"\\mid|[|:]", inside)
    if not brackets:
        text = _GROUPED.sub(lambda match: re.sub("[, ']", "", match[0]), text)
    members = []
    for member in split(inside if is_set else text, _JOINT):
        has_two_signs = member.count(r"\pm") == 1
        members += [member.replace(r"\pm", sign) for sign in "+-"] if has_two_signs else [member]
    return members


def _compare_in_order(truths: Sequence[str], answers: Sequence[str], level: int) -> bool:
    pairs = zip(truths, answers, strict=False)
    return len(truths) == len(answers) and all(_compare(truth, answer, level + 1) for truth, answer in pairs)


def _compare_in_any_order(truths: Sequence[str], answers: Sequence[str], level: int) -> bool:
    if len(truths) == 1:  # One value may be given in two ways.
        return all(_compare(truths[0], answer, level + 1) for answer in answers)
    if len(truths) != len(answers):
        return False
    names_each = len({name for name, _ in map(_split_name, truths) if name}) == len(truths)  # as in `x = 1, y = 2`
    if names_each and not any(name for name, _ in map(_split_name, answers)):
        return _compare_in_order(truths, answers, level)
    remaining = list(answers)
    for truth in truths:
        match = next((answer for answer in remaining if _compare(truth, answer, level + 1)), None)
        if match is None:
            return False
        remaining.remove(match)
    return True


def _split_name(text: str) -> tuple[str, list[str]]:
    """Return what an answer assigns to, if anything, and its other sides: `x = 1/2 = 0.5` gives `x`, and two sides."""
    first, *others = sides = split(text, _EQUALS)
    if not others:
        first, *others = split(text, _ABOUT)
        others = [r"\approx ".join(others)] if others else []
    if others and _NAME.fullmatch(_ARGUMENTS.sub("", first)):
        return first.replace(" ", ""), others
    return "", sides


def _compare_sides(truth: str, answer: str, level: int) -> bool:
    """Every side of an answer such as `x = 2 + 3 = 5` must equal the truth."""
    (true_name, true_sides), (name, sides) = _split_name(truth), _split_name(answer)
    is_truth_an_equation = not true_name and len(true_sides) > 1
    if is_truth_an_equation or (true_name and name != true_name and (name or len(sides) > 1)):
        is_answer_an_equation = bool(name) + len(sides) == 2
        return is_answer_an_equation and symbolic.are_equal(truth, answer)  # The terms may stand on other sides.
    if true_name or name or len(sides) > 1:
        return all(any(_compare(true_side, side, level + 1) for true_side in true_sides) for side in sides)
    return any(_compare_brackets(one, other, level) for one in _readings(truth) for other in _readings(answer))


def _readings(text: str) -> list[str]:
    """Return both sides of `\\sqrt{2} \\approx 1.41`, or neither if the second is not the first one rounded."""
    sides = split(text, _ABOUT)
    if len(sides) == 1 or not sides[0]:
        return sides[-1:]
    exact, rounded = (split_unit(side).amount for side in (sides[0], sides[-1]))
    if len(sides) > 2 or not re.fullmatch(r"-?[0-9]+(?:\.[0-9]+)?", rounded):
        return []
    return sides if symbolic.are_equal(exact, rounded, decimals=-int(Decimal(rounded).as_tuple().exponent)) else []


def _compare_brackets(truth: str, answer: str, level: int) -> bool:
    (true_brackets, true_inside), (brackets, inside) = unbracket(truth), unbracket(answer)
    truths, answers = split(true_inside, _COMMA), split(inside, _COMMA)
    if true_brackets and brackets and len(truths) > 1 and len(answers) > 1:
        return true_brackets == brackets and _compare_in_order(truths, answers, level)
    if true_brackets == "()" and len(truths) == 1:
        return _compare(true_inside, answer, level + 1)
    if brackets == "()" and len(answers) == 1:
        return _compare(truth, inside, level + 1)
    return _compare_measured(truth, answer)


def _compare_measured(truth_text: str, answer_text: str) -> bool:
    truth, answer = split_unit(truth_text), split_unit(answer_text)
    if truth.unit and answer.unit and truth.unit != answer.unit:
        return False
    if _compare_amounts(truth, answer):
        size = read_exact(truth.amount)
        # The truth 40 may count percent, but the truth 0.2 is a share, and 0.2% is a hundredth of it.
        return not (answer.unit == PERCENT and not truth.unit and size is not None and 0 < abs(size) < 1)
    if (truth.unit == PERCENT) == (answer.unit == PERCENT):
        return False
    if truth.unit == PERCENT:
        return not answer.unit and _compare_amounts(truth, answer._replace(scale=100 * answer.scale))
    return not truth.unit and _compare_amounts(truth._replace(scale=100 * truth.scale), answer)


def _compare_amounts(truth: Measured, answer: Measured) -> bool:
    true_value, value = read_exact(truth.amount), read_exact(answer.amount)
    if true_value is not None and value is not None:
        return true_value * truth.scale == value * answer.scale
    if truth.scale != answer.scale:
        scaled_truth, scaled_answer = (rf"{scale} \cdot ({amount})" for amount, scale, _ in (truth, answer))
        return symbolic.are_equal(scaled_truth, scaled_answer)
    return _compare_expressions(truth.amount, answer.amount)


def _compare_expressions(truth: str, answer: str) -> bool:
    if _SPARE_SPACE.sub("", truth) == _SPARE_SPACE.sub("", answer):
        return True
    if clock := _CLOCK.fullmatch(truth):  # It may be a time of day, which does not cancel as a ratio does.
        return answer.removeprefix("0") == clock[1].removeprefix("0")
    if in_base := _IN_BASE.fullmatch(truth):
        other = _IN_BASE.fullmatch(answer)
        return in_base.groups() == other.groups() if other else answer == in_base[1]
    if _WORDS.fullmatch(truth) or _WORDS.fullmatch(answer):
        return _letters(truth) == _letters(answer)
    return _SEQUENCE.findall(truth) == _SEQUENCE.findall(answer) and symbolic.are_equal(truth, answer)


def _letters(words: str) -> str:
    return re.sub(r"\\text|[{} ]", "", words).removesuffix(".").casefold()
