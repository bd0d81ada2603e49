"""Reads an annotation as people and programs write it, and recognises a cell that stands for a missing one."""

import ast
import contextlib
import json
import re
from typing import Any

from orarl.errors import OraRLError, excerpt
from orarl.tasks.formats import FENCE, between, read_answer
from orarl.tasks.numbers import write_number

MAX_DEPTH = 100  # of lists and objects within one value
MAX_ITEMS = 5_000_000  # commas and opening brackets in one value of JSON
MAX_LITERAL_LENGTH = 1_000_000  # characters in any other spelling, for each of which Python's parser may take 300 bytes

_ITEM = r"(?<![\w.:])-?[0-9.][0-9.:]*(?:e[-+]?[0-9]+)?(?: ?s(?:ec(?:ond)?s?)?)?"
_BARE_ITEMS = re.compile(rf"[][(),\s]+|({_ITEM})(?=[]),\s])", re.IGNORECASE)
# NumPy prints no comma between texts or objects, and Python would join the texts `'2' '5'` into one.
_ITEM_WITHOUT_COMMA = re.compile(r"""('(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?|[]}])(\s{1,99}(?=['"\[{]))?""", re.DOTALL)
_NUMPY_WORDS = re.compile(r"(?:np\.|numpy\.)?(?:array|u?int(?:32|64)|float(?:32|64))(?=\()|,\s{0,9}dtype=\w+")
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


def unwrap(annotation: str) -> str:
    """Return an annotation's text without the answer tags or the code fence around it."""
    text = read_answer(annotation) or annotation.strip()
    fenced = between(text, FENCE, FENCE)
    if fenced is not None:
        text = fenced.removeprefix("json").removeprefix("python").strip()
        text = read_answer(text) or text
    return text


def read_annotation(ground_truth: Any) -> Any:
    """Return a ground truth as dicts, lists and scalars. Text that spells none of them as a whole stays text.

    For example, `"[3, 7.5]"`, `"<answer>(3, 7.5)</answer>"` and `np.array([3, 7.5])` all give `[3, 7.5]`. Items that
    Python cannot read stay text within their list: `"[00:42 01:05]"` gives `["00:42", "01:05"]`.
    """
    if not isinstance(ground_truth, str):
        return plain(ground_truth)
    text = unwrap(ground_truth)
    items = count_items(text)
    if items > MAX_ITEMS:
        raise OraRLError(f"a value may have at most {MAX_ITEMS:,} commas and brackets")
    try:
        value = _read_value(text)
        is_too_deep = items > MAX_DEPTH and is_deeper_than(MAX_DEPTH, value)
    except RecursionError:
        is_too_deep = True
    if is_too_deep:
        raise OraRLError(f"a value may be nested at most {MAX_DEPTH} deep, and {excerpt(text, 40)} is deeper")
    return plain(value) if "null" in text else value


def read_text_annotation(ground_truth: Any) -> str:
    """Return a ground truth that is a word or a number as text with all its digits, and any other as empty text."""
    value = plain(ground_truth)
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, bool | list | dict) or value is None or value != value:  # Only NaN differs from itself.
        return ""
    if isinstance(value, str):
        text = unwrap(value)
        is_quoted = len(text) > 2 and text[0] == text[-1] and text[0] in "\"'" and text[0] not in text[1:-1]
        return text[1:-1].strip() if is_quoted else text
    return write_number(value) if isinstance(value, float) else str(value)


def read_texts(value: Any) -> list[Any]:
    """Return the items of a list, or of a cell that spells a list of texts. Any other value is the only item."""
    if isinstance(value, str):
        listed = read_annotation(value) if value.lstrip().startswith(('["', "['")) else None
        if isinstance(listed, list) and any(re.match(r"[\a\x08\f\v]", str(item)) for item in listed):
            raise OraRLError(f"the list {excerpt(value)} needs its backslashes doubled")
        return listed if isinstance(listed, list) else [value]
    value = plain(value)
    return value if isinstance(value, list) else [value]


def plain(value: Any) -> Any:
    """Turn arrays and tuples into lists, and drop the nulls that Parquet gives to a struct's unused fields."""
    if type(value) in (int, float, str):
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


def count_items(text: str, start: int = 0, end: int | None = None) -> int:
    """Return a bound on the items that a text spells, without parsing it."""
    return text.count(",", start, end) + text.count("[", start, end) + text.count("{", start, end)


def is_deeper_than(levels: int, value: Any) -> bool:
    if not isinstance(value, list | dict):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(is_deeper_than(levels - 1, item) for item in children if isinstance(item, list | dict))


def _as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        raise OraRLError(f"the object {excerpt(value)} was given one of its keys twice")
    return value


# Integers are read as floats, because reading a long run of digits as an integer takes quadratic time.
_JSON = json.JSONDecoder(parse_int=float, object_pairs_hook=_as_object)


def _read_value(text: str) -> Any:
    with contextlib.suppress(json.JSONDecodeError):
        if (value := _JSON.decode(text)) is not None:
            return value
    if not text.startswith(("[", "(", "{", "array(", "np.array(")):
        return text
    is_quoted = "'" in text or '"' in text
    if len(text) > MAX_LITERAL_LENGTH:
        raise OraRLError(f"a value that is not JSON may have at most {MAX_LITERAL_LENGTH:,} characters")
    literal = _ITEM_WITHOUT_COMMA.sub(_add_comma, text) if is_quoted else _NUMPY_WORDS.sub("", text)
    with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError):
        node = ast.parse(literal, mode="eval").body
        has_comment = "#" in literal and ast.get_source_segment(literal, node) != literal
        return text if has_comment else plain(ast.literal_eval(node))  # This reads literals and runs nothing.
    return _read_bare_items(literal) or text


def _add_comma(match: re.Match[str]) -> str:
    return f"{match[1]}," if match[2] else match[0]


def _read_bare_items(text: str) -> list[Any] | None:
    """Read brackets that hold numbers or times, with or without commas, as NumPy prints them and people type them."""
    if _BARE_ITEMS.sub("", text):
        return None
    quoted = _BARE_ITEMS.sub(lambda match: f'"{match[1]}",' if match[1] else _keep_brackets(match[0]), text)
    with contextlib.suppress(json.JSONDecodeError):
        values = _JSON.decode(f"[{quoted}]".replace(",]", "]"))
        return values[0] if len(values) == 1 else values
    return None


def _keep_brackets(marks: str) -> str:
    return "".join("[" if mark in "[(" else "]," for mark in marks if mark in "[]()")


def is_placeholder(text: str) -> bool:
    """`\\text{none}` is no placeholder, because nobody types the markup for an empty cell."""
    if len(text) > 40 or text.isdecimal():
        return False
    bare = text.strip("$() ").replace(r"\text{N/A}", "N/A")
    return any(_PLACEHOLDER.fullmatch(spelling) for spelling in (text, bare, bare.removesuffix(".")))
