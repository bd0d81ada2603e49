"""Recognises the cells that stand for a missing annotation, or for one that a spreadsheet has destroyed."""

import re

_MONTH = "(?:jan|feb|m[aä]r|apr|ma[yi]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]{0,6}"
_PLACEHOLDER = re.compile(
    r"n/a|n\.a\.?|<na>|(?-i:NA|NaT)|nan|none|null|nil|tb[adc]|todo|unknown|missing|notfound|\\N|[-\u2013\u2014?_.#]+"
    r"|#[a-z][a-z0-9/_]*[!?]?|err:[0-9]+"  # a spreadsheet's errors, such as #DIV/0!
    rf"|[0-9]{{1,2}}(?:-|\. ?){_MONTH}(?:-[0-9]{{2,4}})?|{_MONTH}-[0-9]{{2}}"  # It turns 1/2 into 2-Jan.
    r"|(?:19|20)[0-9]{2}-[01][0-9]-[0-3][0-9](?:[ t][0-9:]+)?|[0-9]{1,2}([/.])[0-9]{1,2}\1(?:19|20)[0-9]{2}",
    re.IGNORECASE,
)


def is_placeholder(text: str) -> bool:
    return _PLACEHOLDER.fullmatch(text) is not None
