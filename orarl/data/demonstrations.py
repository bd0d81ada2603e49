"""The file of demonstrations that `offline.path` names. docs/objective.md describes it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from orarl.config.validation import NonNegative, validate
from orarl.data.readers import read_records
from orarl.data.records import Values, field_name, read_values
from orarl.errors import OraRLError, excerpt

FORMAT_KEY, FORMAT = "orarl_format", 1  # on the rows that we write; users' rows need none

Messages = list[dict[str, str]]


class _Entry(NamedTuple):
    where: str
    values: Values


@dataclass(frozen=True)
class Demonstration:
    where: str
    prompt: Messages
    response: str
    finished: bool  # false where a length limit cut it off
    weight: float | None
    origin: str | None


def read_demonstrations(path: Path) -> Iterator[Demonstration]:
    for record in _read_entries(path, ("prompt", "messages")):
        where, values = record.where, record.values
        if str(values.get(FORMAT_KEY, FORMAT)) not in (str(FORMAT), f"{FORMAT}.0"):
            raise OraRLError(
                f"{where} has {FORMAT_KEY} {values[FORMAT_KEY]}, but this orarl reads {FORMAT}. Upgrade it."
            )
        prompt, response = _read_turns(record)
        if not response.strip() and FORMAT_KEY not in values:  # a teacher may end its turn at once
            raise OraRLError(f"{where} has no `response`. Its fields are: {', '.join(values)}.")
        origin = None if "origin" not in values else str(values["origin"]).strip()
        yield Demonstration(where, prompt, response, _read_finished(record), _read_weight(record), origin)


def read_prompts(path: Path, column: str) -> Iterator[tuple[str, Messages]]:
    """Each record's place and prompt."""
    for record in _read_entries(path, (field_name(column),)):
        yield record.where, _read_messages(record, field_name(column))


def _read_turns(record: _Entry) -> tuple[Messages, str]:
    if "response" in record.values or "messages" not in record.values:
        response = record.values.get("response", "")
        if isinstance(response, bool) or not isinstance(response, str | int | float):
            raise OraRLError(f"{record.where}: `response` must be text, not {excerpt(response)}.")
        column = "messages" if "messages" in record.values and "prompt" not in record.values else "prompt"
        return _read_messages(record, column), str(response)
    *prompt, last = _read_messages(record, "messages")
    if not prompt or last["role"] != "assistant":
        raise OraRLError(f"{record.where}: `messages` must hold a prompt and end with the assistant's answer.")
    return prompt, last["content"]


def _read_messages(record: _Entry, column: str) -> Messages:
    if column not in record.values:
        raise OraRLError(f"{record.where} has no `{column}`. Its fields are: {', '.join(record.values)}.")
    if media := [name for name in ("images", "videos", "audios") if record.values.get(name)]:
        raise OraRLError(f"{record.where} has {media[0]}, but demonstrations are text only.")
    value = record.values[column]
    messages = [{"role": "user", "content": value}] if isinstance(value, str) else value
    if not (isinstance(messages, list) and messages and all(map(_is_text_message, messages))):
        raise OraRLError(
            f"{record.where}: `{column}` must be text, or a list of messages whose `role` and `content` are text, "
            f"not {excerpt(value)}."
        )
    return [{"role": message["role"], "content": message["content"]} for message in messages]


def _is_text_message(message: Any) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def _read_weight(record: _Entry) -> float | None:
    weight: Any = record.values.get("weight")
    if isinstance(weight, str):
        if not weight.strip():
            return None
        with contextlib.suppress(ValueError):
            weight = float(weight)
    if weight is not None:
        validate(f"{record.where}: `weight`", weight, NonNegative)
    return weight


def _read_finished(record: _Entry) -> bool:
    value = record.values.get("finished", True)
    if (word := str(value).strip().lower()) not in ("true", "false", "1", "0"):
        raise OraRLError(f"{record.where}: `finished` must be true or false, not {excerpt(value)}.")
    return word in ("true", "1")


def _read_entries(path: Path, columns: tuple[str, ...]) -> Iterator[_Entry]:
    for record in read_records(path, columns):
        try:
            values = read_values(record)
        except OraRLError as error:
            raise OraRLError(f"{path}, {record.place}: {error}.") from None
        yield _Entry(f"{path}, {record.place}", values)
