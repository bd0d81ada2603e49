"""Decides whether two maths answers are equal.

Lists, equations, units, words and plain numbers are compared here, because math-verify reads only a part of them: it
takes `42 \\text{ or 43}` and `41 = 42` for 42. Only the expressions that remain go to `symbolic`.
"""

import functools
import re
import warnings
from collections.abc import Sequence
from decimal import Decimal

from orarl.errors import excerpt
from orarl.tasks.maths import symbolic
from orarl.tasks.maths.quantities import THOUSANDS, Measured, is_word, read_exact, split_unit
from orarl.tasks.maths.spelling import ABOUT, align_sets, respell, split, split_name, unbracket

_LABELLED = re.compile(r"(?:\(([A-H])\)|([A-H])[.):](?= ))[.:]? ?(.*)|([A-H])")
_LATE_LABEL = re.compile(r"\(?([I-Z])[.)] (.+)")  # Without a value after it, such a letter is a variable.
_JOINT = re.compile(r"[,;] ?(?:or |and )?| (?:or|and) |[或和]")
_COMMA = re.compile("[,;]")
_GROUPED = re.compile(rf"(?<![0-9.,_^]){THOUSANDS}(?!,[0-9])")
_CLOCK = re.compile(r"(?<![0-9])[0-9]{1,2}:[0-5][0-9](?![0-9])")
_IN_BASE = re.compile(r"\(?0*([0-9][0-9A-F]*|[A-F]+[0-9][0-9A-F]*)\)? ?_ ?\{? ?([0-9]+) ?\}?")
_WORDS = re.compile(r"\\text\{[^{}]*\}|[A-Z]{2,}|(?i:no)|(?=.*[^\W\d_]{4})[^\W\d_]+(?:[ -][^\W\d_]+)*")
_SEQUENCE = re.compile("[A-Z]{3,}")  # such as the corners of an angle, whose order matters
_SPARE_SPACE = re.compile(r"(?<![0-9]) | (?![0-9])")
_MEMBER_OF = re.compile(r"\A[A-Za-z] ?\\in(?![a-z]) ?")
_INEQUALITY = re.compile(r"[<>]|\\[lg]e(?![a-z])")
_MOST_LEVELS = 8  # of lists within lists


@functools.lru_cache(4096)  # A group's responses often agree.
def are_equal(truth: str, answer: str) -> bool:
    """Return whether the whole answer means the whole truth. Raise `symbolic.TooSlow` if SymPy cannot tell in time."""
    return truth == answer or _compare_labelled(_without_braces(respell(truth)), _without_braces(respell(answer)))


def _keeps_order(truth: str, answer: str) -> bool:
    """Return whether an answer that equals the truth also lists its members in that order, or names each of them."""
    truths, answers = (_read_point(text) or _split_list(text) for text in (respell(truth), respell(answer)))
    is_named = bool(_sort_by_name(truths) and _sort_by_name(answers))
    return len(truths) == 1 or len(answers) == 1 or is_named or _compare_in_order(truths, answers, 0)


def _without_braces(text: str) -> str:
    """Drop braces that only group, as in `{{C}}`. Those around a list or a condition may mean a set."""
    inside = text.lstrip("{ ")
    for _ in range(min(text[: len(text) - len(inside)].count("{"), _MOST_LEVELS)):
        brackets, inside = unbracket(text)
        text = inside if brackets == "{}" and not re.search(r"[,|:]|\\mid", inside) else text
    return text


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
    if late := _LATE_LABEL.fullmatch(text):
        return late[1], late[2]
    match = _LABELLED.fullmatch(re.sub(r"\A\\text\{ ?(\(?[A-H](?:[.):][^{}]*)?) ?\}", r"\1", text))
    if match is None or re.match(r"[,;]|(?:or|and) |\([A-H]\)", match[3] or ""):
        return "", text
    return match[1] or match[2] or match[4], match[3] or ""


def _compare(truth: str, answer: str, level: int) -> bool:
    if _SPARE_SPACE.sub("", truth) == _SPARE_SPACE.sub("", answer):
        return True
    if not truth or not answer or level > _MOST_LEVELS:
        return False
    truth, answer = align_sets(_MEMBER_OF.sub("", truth), _MEMBER_OF.sub("", answer))
    truths, answers = _split_list(truth), _split_list(answer)
    if len(truths) == len(answers) == 1:
        return _compare_sides(truths[0], answers[0], level)
    if _INEQUALITY.search(truth) and {_joints(truth), _joints(answer)} == {"or", "and"}:
        return False
    if (point := _read_point(truth)) and not unbracket(answer)[0]:  # `(1, 2)` may be given as `1, 2` or `x = 1, y = 2`.
        has_no_names = not any(split_name(member)[0] for member in answers)
        return _compare_in_order(point, answers if has_no_names else _sort_by_name(answers), level)
    if _sort_by_name(truths) and not any(split_name(member)[0] for member in answers):
        return _compare_in_order(truths, _read_point(answer) or answers, level)
    return _compare_in_any_order(truths, answers, level)


def _joints(text: str) -> str:
    return " ".join(sorted(set(re.findall(" (or|and) ", text))))


def _read_point(text: str) -> list[str]:
    brackets, inside = unbracket(text)
    return coordinates if brackets == "()" and len(coordinates := split(inside, _COMMA)) > 1 else []


def _sort_by_name(members: Sequence[str]) -> list[str]:
    """Return the members of a list such as `y = 2, x = 1` by their names, or none unless each has its own name."""
    by_name = {split_name(member)[0]: member for member in members}
    return [by_name[name] for name in sorted(by_name)] if len(by_name) == len(members) and all(by_name) else []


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
    remaining = list(answers)
    for truth in truths:
        match = next((answer for answer in remaining if _compare(truth, answer, level + 1)), None)
        if match is None:
            return False
        remaining.remove(match)
    return True


def _compare_sides(truth: str, answer: str, level: int) -> bool:
    """Every side of an answer such as `x = 2 + 3 = 5` must equal the truth."""
    true_name, true_sides = split_name(truth)
    name, sides = split_name(answer, may_be_expression=not true_name and len(true_sides) == 1)
    if true_name and name and true_name != name and "(" in true_name + name:  # f(1) = 2 says nothing of f(3).
        return False
    is_truth_an_equation = not true_name and len(true_sides) > 1
    if is_truth_an_equation or (true_name and name != true_name and (name or len(sides) > 1)):
        is_answer_an_equation = bool(name) + len(sides) == 2
        return is_answer_an_equation and symbolic.are_equal(truth, answer)  # The terms may stand on other sides.
    if true_name or name or len(sides) > 1:
        return all(any(_compare(true_side, side, level + 1) for true_side in true_sides) for side in sides)
    return any(_compare_brackets(one, other, level) for one in _readings(truth) for other in _readings(answer))


def _readings(text: str) -> list[str]:
    """Return both sides of `\\sqrt{2} \\approx 1.41`, or neither if the second is not the first one rounded."""
    sides = split(text, ABOUT)
    if len(sides) == 1 or not sides[0]:
        return sides[-1:]
    exact, rounded = (split_unit(side).amount for side in (sides[0], sides[-1]))
    if len(sides) > 2 or not re.fullmatch(r"-?[0-9]+(?:\.[0-9]+)?", rounded) or not Decimal(rounded):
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
    if not truth.conflicts_with(answer) and _compare_with_percentages(truth, answer):
        return True
    # What looks like a unit, as in `2 m`, may be a variable after all.
    has_italics = any(re.search(r"[0-9] [A-Za-z]{1,3}\Z", text) for text in (truth_text, answer_text))
    is_one_whole = (truth.amount == truth_text) != (answer.amount == answer_text)
    if not (has_italics and is_one_whole) or (is_number(truth_text) and is_number(answer_text)):
        return False
    return _compare_expressions(truth_text, answer_text)


def _compare_with_percentages(truth: Measured, answer: Measured) -> bool:
    if _compare_amounts(truth, answer):
        size = read_exact(truth.amount)
        # The truth 40 may count percent, but the truth 0.2 is a share, and 0.2% is a hundredth of it.
        return not (answer.is_percentage and not truth.units and size is not None and 0 < abs(size) < 1)
    if truth.is_percentage and not answer.units:
        return _compare_amounts(truth, answer._replace(scale=100 * answer.scale))
    if answer.is_percentage and not truth.units:
        return _compare_amounts(truth._replace(scale=100 * truth.scale), answer)
    return False


def _compare_amounts(truth: Measured, answer: Measured) -> bool:
    true_value, value = read_exact(truth.amount), read_exact(answer.amount)
    if true_value is not None and value is not None:
        return true_value * truth.scale == value * answer.scale
    if truth.scale != answer.scale:
        scaled_truth, scaled_answer = (rf"{scale} \cdot ({amount})" for amount, scale, _, _ in (truth, answer))
        return symbolic.are_equal(scaled_truth, scaled_answer)
    return _compare_expressions(truth.amount, answer.amount)


def _compare_expressions(truth: str, answer: str) -> bool:
    if _without_markup(truth) == _without_markup(answer):
        return True
    if _CLOCK.search(truth):  # It may be a time of day, which does not cancel as a ratio does.
        as_ratio = re.sub(r"\A\\frac\{([0-9]+)\}\{([0-9]+)\}\Z", r"\1:\2", answer)
        return as_ratio.removeprefix("0") == truth.removeprefix("0")
    if in_base := _IN_BASE.fullmatch(truth):
        other = _IN_BASE.fullmatch(answer)
        return in_base.groups() == other.groups() if other else answer == in_base[1]
    if _WORDS.fullmatch(truth) or (truth.isalpha() and truth.isascii() and is_word(truth)):
        return _without_markup(truth).casefold() == _without_markup(answer).casefold()
    sequences = _SEQUENCE.findall(truth)
    return (not sequences or sequences == _SEQUENCE.findall(answer)) and symbolic.are_equal(truth, answer)


def _without_markup(text: str) -> str:
    return _SPARE_SPACE.sub("", " ".join(re.sub(r"\\text\{([^{}]*)\}", r" \1 ", text).split())).removesuffix(".")


def is_right(truth: str, answer: str, is_ordered: bool = False) -> bool:
    try:
        is_equal = bool(truth) and are_equal(truth, answer)
        return is_equal and (not is_ordered or _keeps_order(truth, answer))
    except symbolic.TooSlow:
        limit = f"{symbolic.SECONDS:g} s"
        warnings.warn(f"The answer {excerpt(answer)} scores 0: it was not read within {limit}.", stacklevel=1)
        return False
