"""Reads the values of flags for argparse."""

import argparse
import contextlib
import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any


def count(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def count_or_all(text: str) -> int | None:
    return None if text == "all" else count(text)


def non_negative(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number of 0 or more, not {text!r}")


def json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        value = json.loads(text)
        if isinstance(value, dict):
            return value
    raise argparse.ArgumentTypeError(f"must be a JSON object, not {text!r}")


def template_file(text: str) -> str:
    try:
        return Path(text).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise argparse.ArgumentTypeError(f"must be a file with a chat template: {error}") from None


def pair(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not (name and value):
        raise argparse.ArgumentTypeError(f"must be two names with = between them, not {text!r}")
    return name, lines(value)


def lines(text: str) -> str:
    r"""Read `\n` as a line break, which a shell passes on as two characters. `\\n` and LaTeX's `\neq` are none."""
    return re.sub(r"\\(\\?)n(?!(?:eq?|abla|ot|otin|u|eg)\b)", lambda match: r"\n" if match[1] else "\n", text)


def labels(text: str) -> list[str]:
    """Read `spam,ham`, or the labels in the manifest of an earlier command."""
    if not text.endswith(".manifest.json"):
        return [label.strip() for label in text.split(",") if label.strip()]
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, StopIteration):
        return next(filter(None, (source.get("labels") for source in json.loads(Path(text).read_bytes())["sources"])))
    raise argparse.ArgumentTypeError(f"{text} is no manifest that lists labels")


def learning_rate(text: str) -> tuple[str | None, float]:
    """Read `1e-4` as a rate for any method, and `sft=1e-4` as one for that method."""
    method, has_method, number = text.rpartition("=")
    return (method if has_method else None), float(number)


def listed(kind: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    """Return the type that reads `0,1`, `[0, 1]` or `0 1` as a list of distinct values of `kind`."""

    def read(text: str) -> list[Any]:
        with contextlib.suppress(ValueError):
            values = [kind(word) for word in text.strip("[]").replace(",", " ").split()]
            if values and len(set(values)) == len(values):
                return values
        raise argparse.ArgumentTypeError(f"must list different values with commas between them, not {text!r}")

    return read
