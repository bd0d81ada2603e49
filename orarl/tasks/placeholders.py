"""Recognises the cells that stand for a missing annotation, or for one that a spreadsheet has destroyed."""

import re

_MONTH = "(?:jan|feb|m[aä]r|a[pvb]r|ma[yi]|jui?[nl]|aug|sep|o[ck]t|nov|d[eéi][cz]|ene|fév|aoû|ago)[a-z]{0,6}"
_PLACEHOLDER = re.compile(
    r"n/a|n\.a\.?|<na>|(?-i:NA|NaT)|-?nan|none|null|nil|tb[adc]|todo|unknown|missing|\\N|[-\u2013\u2014?_.#]+|\[\]"
    r"|not ?(?:available|found|applicable|given)|no answer|proof|blank|k\.a\.?|\[nan\]"
    r"|=[a-z]{1,2}[0-9]+\b.*|see (?:the )?(?:solution|above|below)"
    r"|#[\u00a1\u00bf]?[^\W\d][\w/]*[!?]?(?: n/a)?|err:[0-9]+"  # a spreadsheet's errors, such as #DIV/0!
    rf"|[0-9]{{1,2}}(?:-|\. ?){_MONTH}(?:-[0-9]{{2,4}})?|{_MONTH}-[0-9]{{2}}"  # It turns 1/2 into 2-Jan.
    r"|(?:19|20)[0-9]{2}([-/])[01]?[0-9]\1[0-3]?[0-9](?:[ t][0-9:]+)?|[0-9]{1,2}月[0-9]{1,2}日"
    r"|[0-9]{1,2}([/.])[0-9]{1,2}\2(?:19|20)?[0-9]{2}",
    re.IGNORECASE,
)


def is_placeholder(text: str) -> bool:
    """`\\text{none}` is no placeholder, because nobody types the markup for an empty cell."""
    if len(text) > 40 or text.isdecimal():
        return False
    bare = text.strip("$() ").replace(r"\text{N/A}", "N/A")
    return any(_PLACEHOLDER.fullmatch(spelling) for spelling in (text, bare, bare.removesuffix(".")))
