"""Types of command-line arguments, and flags that several commands have."""

import argparse
import contextlib
import json
from collections.abc import Callable
from typing import Any


def count(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def count_or_all(text: str) -> int | None:
    return None if text == "all" else count(text)


def json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"must be a JSON object, not {text!r}")


def pair(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not (name and value):
        raise argparse.ArgumentTypeError(f"must be two names with = between them, not {text!r}")
    return name, value


def listed(kind: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def read(text: str) -> list[Any]:
        with contextlib.suppress(ValueError):
            if (values := list(map(kind, text.strip("[]").replace(",", " ").split()))) and len({*values}) == len(
                values
            ):
                return values
        raise argparse.ArgumentTypeError(f"must list different values with commas between them, not {text!r}")

    return read


def add_recipe_flags(add: Callable[..., Any]) -> None:
    add("--config-dir", "-cd", "--config-path", "-cp", metavar="DIR", help="the folder of a recipe")
    add("--config-name", "-cn", metavar="NAME", help="the recipe")


def add_model_flags(add: Callable[..., Any], max_tokens: int) -> None:
    add("--max-tokens", type=count, default=max_tokens, metavar="N", help="of each answer (default: %(default)s)")
    add("--batch-size", type=count, default=16, metavar="N", help="prompts at a time (default: %(default)s)")
    add("--chat-template-kwargs", type=json_object, default={}, metavar="JSON", help='as {"enable_thinking": false}')
    add("--trust-remote-code", action="store_true", help="run the model's own code")


def add_column_flags(add: Callable[..., Any]) -> None:
    for key, default in (("prompt", "prompt"), ("image", "images"), ("video", "videos")):
        add(f"--{key}-key", default=default, metavar="COLUMN", help=f"data.{key}_key (default: %(default)s)")
