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
        value = json.loads(text)
        if isinstance(value, dict):
            return value
    raise argparse.ArgumentTypeError(f"must be a JSON object, not {text!r}")


def pair(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not (name and value):
        raise argparse.ArgumentTypeError(f"must be two names with = between them, not {text!r}")
    return name, value


def listed(kind: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    """Return the type that reads `0,1`, `[0, 1]` or `0 1` as a list of distinct values of `kind`."""

    def read(text: str) -> list[Any]:
        with contextlib.suppress(ValueError):
            values = [kind(word) for word in text.strip("[]").replace(",", " ").split()]
            if values and len(set(values)) == len(values):
                return values
        raise argparse.ArgumentTypeError(f"must list different values with commas between them, not {text!r}")

    return read


def add_command(commands: Any, name: str, handler: str, summary: str, description: str) -> Any:
    """Add a command and return its parser. Its `handler`, a `module:function`, is imported only when it runs."""
    parser = commands.add_parser(name, help=summary, description=description)
    parser.set_defaults(handler=f"orarl.cli.{handler}")  # Some handlers load torch, which is slow.
    return parser


def add_training_arguments(add: Callable[..., Any]) -> None:
    add("arguments", nargs="*", metavar="KEY=VALUE", help="the overrides of the training command")
    add("--config-dir", "-cd", "--config-path", "-cp", metavar="DIR", help="the folder of a recipe")
    add("--config-name", "-cn", metavar="NAME", help="the recipe")


def add_reward_flags(add: Callable[..., Any]) -> None:
    add("--reward", metavar="FILE.py", help="a reward function (default: orarl's for its tasks, else verl's)")
    add("--register", action="append", default=[], metavar="FILE.py", help="a file that registers your own tasks")
    add("--reward-name", default="compute_score", metavar="NAME", help="the function's name (default: %(default)s)")
    add("--reward-kwargs", type=json_object, default={}, metavar="JSON", help="further arguments of the function")


def add_model_flags(add: Callable[..., Any], max_tokens: int) -> None:
    add("--max-tokens", type=count, default=max_tokens, metavar="N", help="answer length (default: %(default)s)")
    add("--batch-size", type=count, default=16, metavar="N", help="prompts at a time (default: %(default)s)")
    add_tokenizer_flags(add)


def add_tokenizer_flags(add: Callable[..., Any]) -> None:
    add("--chat-template-kwargs", type=json_object, default={}, metavar="JSON", help='as {"enable_thinking": false}')
    add("--trust-remote-code", action="store_true", help="run the code that comes with the model or its tokenizer")


def add_column_flags(add: Callable[..., Any]) -> None:
    for key, default in (("prompt", "prompt"), ("image", "images"), ("video", "videos")):
        add(f"--{key}-key", default=default, metavar="COLUMN", help=f"data.{key}_key (default: %(default)s)")
