"""The errors for bad input and a missing extra, and helpers that word them."""

import difflib
import importlib
from collections.abc import Iterable
from typing import Any


class OraRLError(ValueError):
    """The user must fix a setting, a sample or an argument, which the message names."""


class NeedsSetting(OraRLError):
    """A record shows that its whole file may be misread. That stops the command, unlike a single bad record."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the known name nearest to `name`, or all of them if none is near."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(names)}."


def excerpt(value: object, limit: int = 200) -> str:
    """Quote `value` for a one-line message, with the middle of a long one left out."""
    try:
        text = repr(value)
    except (RecursionError, ValueError):  # Python refuses to write a very deep list or a very long integer.
        text = f"a very large {type(value).__name__}"
    return text if len(text) <= limit else f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"


class MissingExtra(ImportError):
    """An optional dependency is absent. This is not a ValueError, which callers would take for one bad sample."""

    def __init__(self, extra: str, purpose: str) -> None:
        super().__init__(extra, purpose)

    def __str__(self) -> str:
        extra, purpose = self.args
        return f"{purpose} needs the `{extra}` extra. In orarl's folder, run: pip install '.[{extra}]'"


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtra(extra, purpose) from error
