"""The error for bad input, and helpers that word it."""

import difflib
from collections.abc import Iterable


class OraRLError(ValueError):
    """A setting, sample or argument that the user must fix. The message names it."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence offering the known name nearest to `name`, or all of them when none is near."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(names)}."


def excerpt(value: object, limit: int = 200) -> str:
    """`value` quoted for a one-line message, with the middle of a long one left out."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
