"""Reads the file of demonstrations that `offline.path` names, and the prompts that a teacher is to answer."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orarl.config.field_types import NonNegative
from orarl.config.validation import validate
from orarl.data.readers import read_each
from orarl.data.records import Record, Values, field_name, read_values
from orarl.data.schema import FORMAT_KEY, check_format
from orarl.errors import OraRLError, excerpt

FORMAT = 1  # We write it on our records. Users' records need none.

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Demonstration:
    where: str
    prompt: Messages
    response: str
    finished: bool  # It is false where a length limit cut the response off.
    weight: float | None
    origin: str | None


def read_demonstrations(path: Path) -> Iterator[Demonstration]:
    return read_each(path, ("prompt", "messages"), _read_demonstration)


def read_prompts(path: Path, column: str) -> Iterator[tuple[str, Messages]]:
    """Yield each record's place and prompt."""
    name = field_name(column)
    return read_each(path, (name,), lambda where, record: (where, _read_messages(read_values(record), name)))


def _read_demonstration(where: str, record: Record) -> Demonstration:
    values = read_values(record)
    check_format("it", values.get(FORMAT_KEY, FORMAT), FORMAT)
    prompt, response = _read_turns(values)
    if not response.strip() and FORMAT_KEY not in values:  # A teacher may end its turn at once.
        raise OraRLError(f"it has no `response`. Its fields are: {', '.join(values)}")
    finished = str(values.get("finished", True)).strip().lower()
    if finished not in ("true", "false", "1", "0"):
        raise OraRLError(f"`finished` must be true or false, not {excerpt(values['finished'])}")
    origin = str(values["origin"]).strip() if "origin" in values else None
    return Demonstration(where, prompt, response, finished in ("true", "1"), _read_weight(values.get("weight")), origin)


def _read_turns(values: Values) -> tuple[Messages, str]:
    if "messages" in values and "response" not in values:
        *prompt, last = _read_messages(values, "messages")
        if not prompt or last["role"] != "assistant":
            raise OraRLError("`messages` must hold a prompt and end with the assistant's answer")
        return prompt, last["content"]
    response = values.get("response", "")
    if type(response) not in (str, int, float):
        raise OraRLError(f"`response` must be text, not {excerpt(response)}")
    column = "messages" if "messages" in values and "prompt" not in values else "prompt"
    return _read_messages(values, column), str(response)


def _read_messages(values: Values, column: str) -> Messages:
    if column not in values:
        raise OraRLError(f"it has no `{column}`. Its fields are: {', '.join(values)}")
    if media := [name for name in ("images", "videos", "audios") if values.get(name)]:
        raise OraRLError(f"it has {media[0]}, but demonstrations are text only")
    value = values[column]
    messages = [{"role": "user", "content": value}] if isinstance(value, str) else value
    if not (isinstance(messages, list) and messages and all(map(_is_text_message, messages))):
        wanted = "text, or a list of messages whose `role` and `content` are text"
        raise OraRLError(f"`{column}` must be {wanted}, not {excerpt(value)}")
    return [{"role": message["role"], "content": message["content"]} for message in messages]


def _is_text_message(message: Any) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def _read_weight(weight: Any) -> float | None:
    if isinstance(weight, str):
        with contextlib.suppress(ValueError):
            weight = float(weight) if weight.strip() else None
    return validate("`weight`", weight, NonNegative | None)
