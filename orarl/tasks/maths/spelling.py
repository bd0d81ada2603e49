"""Rewrites a maths answer, also an equation or a set, in one plain spelling of LaTeX, and splits it at its signs."""

import re
import unicodedata

_SIGNS = str.maketrans(
    {
        **dict.fromkeys("\u2212\u2013\u2014", "-"),
        **dict.fromkeys("\u2044\u2215", "/"),
        **dict.fromkeys("\u00b7\u22c5", r"\cdot "),
        **dict.fromkeys("\u20ac\u00a3\u00a5\u20b9", ""),  # currencies
        **{"\u00d7": r"\times ", "\u00f7": r"\div ", "\u00b1": r"\pm ", "\u00b0": r"^\circ ", "\u2248": r"\approx "},
        **{"\u2264": r"\le ", "\u2265": r"\ge ", "\u2260": r"\ne ", "\u221e": r"\infty ", "\u03c0": r"\pi "},
        **{"\u222a": r"\cup ", "\u2229": r"\cap ", "\u2208": r"\in ", "\u2019": "'", "\u3001": ",", "\u3002": "."},
    }
)
_SUPERSCRIPTS = re.compile("[\u207a\u207b]?[\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+")
_SUBSCRIPTS = re.compile("[\u2080-\u2089]+")
_VULGAR_FRACTION = re.compile("[\u00bc-\u00be\u2150-\u215e]")
_ROOT = re.compile(r"\u221a ?(?:\(([^()]*)\)|\{([^{}]*)\}|([0-9.]+|[A-Za-z]))")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\\\\", "\0"),  # A matrix's line break is set aside, so that no later pattern takes half of it.
        (r"\{,\}|,\\!\s*", ","),
        (r"\\?\$|\\[][()!]|\\(?:left|right|displaystyle|[bB]igg?[lr]?)(?![a-zA-Z])|\u200b", ""),
        (r"\\[,;: ]|~|\\q?quad(?![a-zA-Z])|\s", " "),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\([lg])eq(?:slant)?(?![a-z])", r"\\\1e"),
        (r"\\(?:textbf|textit|textrm|textsf|textnormal|mathrm|mbox)(?![a-zA-Z]) ?|\\text (?=\{)", r"\\text"),
        (r"\{ ?\\rm ", r"\\text{"),
        (r"\\(?:mathbf|boldsymbol|bm|underline)\{([^{}]*)\}", r"\1"),
        (r"\\text\{ *([ie]|[-+0-9.,/:%() ]*|\([A-H]\) *[-0-9. ]*|or|and) *\}", r" \1 "),  # These are no units or words.
        (r"\^ ?\{ ?\\circ ?\}|\\degree", r"^\\circ"),
        (r"\\%", "%"),
        (r"(?:(?<=1)st|(?<=2)nd|(?<=3)rd|(?<=[0-9])(?:th|\^?\{?\\text\{(?:st|nd|rd|th)\}\}?)) *\Z", ""),
        (r"\A *\*\*|\*\*(?=[ .%]*\Z)", ""),  # Markdown's bold
        (r" +", " "),
        (r"(?<!\.)\. ?\Z", ""),
        ("\0", r"\\\\"),
    )
]
_TOKEN = re.compile(r"\\begin|\\end|\\[{}]|[][(){}]")
_OPENING = (r"\begin", r"\{", "(", "[", "{")
_EQUALS = re.compile(r"(?<![<>!])(?<!\\not)(?<!\\not )=")
ABOUT = re.compile(r"\\approx")
_INDEX = re.compile(r"_(?:\{(?:[^{}]|\{[^{}]*\})*\}|\\?\w+)|\^\{?\\prime\}?|'|\\frac\{d[a-z]\}\{d[a-z]\}")
_ARGUMENTS = re.compile(r"(?<=[A-Za-z])\([^()]*\)\Z")
_OPERATION = re.compile(
    r"\\(?:frac|sqrt|pi|[lgn]e|sin|cos|tan|cot|sec|csc|log|ln|exp|cdot|times|div|pm|int|sum)(?![A-Za-z])|[-+*/^|!<>]"
)
_FUNCTION_OR_RELATION = re.compile(r"\\(?:sqrt|pi|[lgn]e|sin|cos|tan|cot|sec|csc|log|ln|exp)(?![A-Za-z])|[<>]")
_LONGEST_NAME = 100
_CONDITION = re.compile(r"\\?\{ ?[A-Za-z](?: ?\\in ?(?:\\mathbb ?\{R\}|R))? ?(?:\\mid|\||:) ?(.+?) ?\\?\}")
_SIGN = re.compile(r" ?(<=|>=|<|>|\\[lg][et](?![a-z])) ?")
_OR, _UNION = re.compile(" or "), re.compile(r"\\cup(?![a-z])")


def respell(answer: str) -> str:
    """Return the answer without decoration, and with LaTeX for Unicode: `$\\mathbf{2}√3$.` gives `2\\sqrt{3}`."""
    if not answer.isascii():
        answer = _SUPERSCRIPTS.sub(lambda match: f"^{{{match[0]}}}", answer)
        answer = _SUBSCRIPTS.sub(lambda match: f"_{{{match[0]}}}", answer)
        answer = unicodedata.normalize("NFKC", _VULGAR_FRACTION.sub(r" \g<0>", answer)).translate(_SIGNS)
        answer = _ROOT.sub(lambda match: rf"\sqrt{{{''.join(match.groups(''))}}}", answer)
    for pattern, replacement in _REWRITES:
        answer = pattern.sub(replacement, answer)
    return answer.strip()


def split(answer: str, separator: re.Pattern[str]) -> list[str]:
    """Split at each separator that no bracket encloses. At commas, `1, (2, 3]` gives `1` and `(2, 3]`."""
    parts, start, scanned, depth = [], 0, 0, 0
    for match in separator.finditer(answer):
        depth += sum(1 if token in _OPENING else -1 for token in _TOKEN.findall(answer, scanned, match.start()))
        scanned = match.start()
        if depth == 0:
            parts.append(answer[start : match.start()].strip())
            start = match.end()
    return [*parts, answer[start:].strip()]


def unbracket(answer: str) -> tuple[str, str]:
    """Return the brackets around the whole answer, if any, and what is inside: `(2, 3]` gives `(]` and `2, 3`."""
    tokens = list(_TOKEN.finditer(answer))
    if len(tokens) < 2 or tokens[0].start() > 0 or tokens[-1].end() < len(answer) or tokens[0][0] == r"\begin":
        return "", answer
    depth = 0
    for token in tokens[:-1]:
        depth += 1 if token[0] in _OPENING else -1
        if depth <= 0:
            return "", answer
    return tokens[0][0] + tokens[-1][0], answer[tokens[0].end() : tokens[-1].start()].strip()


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
