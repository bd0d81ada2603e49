"""Rewrites a maths answer in one plain spelling of LaTeX, and splits it at its outermost signs."""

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
