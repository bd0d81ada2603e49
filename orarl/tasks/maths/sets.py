"""Spells a set of numbers alike, whether it is given as an interval, as inequalities or by a set's condition."""

import re

from orarl.tasks.maths.spelling import split, unbracket

_CONDITION = re.compile(r"\\?\{ ?[A-Za-z](?: ?\\in ?(?:\\mathbb ?\{R\}|R))? ?(?:\\mid|\||:) ?(.+?) ?\\?\}")
_SIGN = re.compile(r" ?(<=|>=|<|>|\\[lg][et](?![a-z])) ?")
_OR, _UNION = re.compile(" or "), re.compile(r"\\cup(?![a-z])")


def align_sets(truth: str, answer: str) -> tuple[str, str]:
    """Return both without a set's braces around a condition, and as intervals if one of them is given so."""
    truth, answer = (match[1] if (match := _CONDITION.fullmatch(text)) else text for text in (truth, answer))
    if _is_intervals(truth) != _is_intervals(answer):
        return _as_intervals(truth), _as_intervals(answer)
    return truth, answer


def _is_intervals(text: str) -> bool:
    return "," in text and all(unbracket(part)[0] in ("()", "(]", "[)", "[]") for part in split(text, _UNION))


def _as_intervals(text: str) -> str:
    """Turn `x < 0 or 1 \\le x < 2` into `(-\\infty, 0) \\cup [1, 2)`. Any other text stays as it is."""
    intervals, variables = [], set()
    for inequality in split(text, _OR):
        parts = _SIGN.split(inequality)
        terms, signs = parts[::2], parts[1::2]
        rises = {sign.startswith(("<", r"\l")) for sign in signs}
        if rises == {False}:
            terms, signs = terms[::-1], signs[::-1]
        if len(terms) == 2 and _is_variable(terms[0]) != _is_variable(terms[1]):
            is_first = _is_variable(terms[0])
            terms, signs = ([r"-\infty", *terms], ["<", *signs]) if is_first else ([*terms, r"\infty"], [*signs, "<"])
        if len(rises) != 1 or len(terms) != 3 or not _is_variable(terms[1]):
            return text
        left, right = (sign.endswith(("=", "e")) for sign in signs)
        intervals.append(f"{'[' if left else '('}{terms[0]}, {terms[2]}{']' if right else ')'}")
        variables.add(terms[1])
    return r" \cup ".join(intervals) if len(variables) == 1 else text


def _is_variable(term: str) -> bool:
    return len(term) == 1 and term.isalpha()
