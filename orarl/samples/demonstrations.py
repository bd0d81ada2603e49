"""Reads the file of demonstrations that `offline.path` names, and the prompts that a teacher is to answer."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orarl.config.validation import NonNegative, validate
from orarl.errors import OraRLError, excerpt
from orarl.samples import record_fields as names
from orarl.samples.dialogues import ASSISTANT, REASONING_FIELDS, SYSTEM, USER, lists_turns, read_reasoning
from orarl.samples.readers import read_each
from orarl.samples.records import Record, Values, as_list, field_name, read_values
from orarl.samples.sample import FORMAT_KEY, check_format
from orarl.samples.stated_fields import list_fields

FORMAT = 1  # We write it on our records. Users' records need none.
_MEDIA = (*names.IMAGE_FIELDS, *names.VIDEO_FIELDS)
_UNREAD = (*names.PARTS_OF_A_QUESTION, *names.BODY_FIELDS, "options", "choices", "tools", "tool_calls")

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Demonstration:
    where: str
    prompt: Messages
    response: str
    finished: bool  # It is false where a length limit cut the response off.
    weight: float | None
    origin: str | None
    reasoning: str = ""  # what comes before the response, where the record has it apart


def read_demonstrations(path: Path) -> Iterator[Demonstration]:
    return read_each(path, ("prompt", "messages", "response"), _read_demonstration)


def read_prompts(path: Path, column: str) -> Iterator[tuple[str, Messages]]:
    """Yield each record's place and prompt."""
    name = field_name(column)
    return read_each(path, (name,), lambda where, record: (where, _read_messages(read_values(record), name)))


def _read_demonstration(where: str, record: Record) -> Demonstration:
    values = read_values(record)
    check_format("it", values.get(FORMAT_KEY, FORMAT), FORMAT)
    is_chat = "messages" in values and not values.keys() >= {"prompt", "response"}
    prompt = _read_messages(values, "messages" if is_chat else "prompt")
    response, reasoning = values.get("response", ""), read_reasoning(values)
    if is_chat and "response" not in values:
        if len(prompt) < 2 or (last := prompt.pop())["role"] != ASSISTANT:
            raise OraRLError("`messages` must hold a prompt and end with the assistant's answer")
        response, reasoning = last["content"], read_reasoning(last) or reasoning
    if type(response) not in (str, int, float) or (lists_turns(response) and FORMAT_KEY not in values):
        raise OraRLError(f"`response` must be text, not {excerpt(response)}")
    if not str(response).strip() and FORMAT_KEY not in values:  # A teacher may end its turn at once.
        raise OraRLError(f"it has no `response`. {list_fields(values)}")
    if (finished := str(values.get("finished", True)).strip().lower()) not in ("true", "false", "1", "0"):
        raise OraRLError(f"`finished` must be true or false, not {excerpt(values['finished'])}")
    origin, weight = str(values.get("origin", "")).strip() or None, _read_weight(values.get("weight"))
    return Demonstration(where, prompt, str(response), finished in ("true", "1"), weight, origin, reasoning)


def _read_messages(values: Values, column: str) -> Messages:
    """Return the messages with the record's `system` and `input`. Raise for any other part that would be lost."""
    if column not in values:
        raise OraRLError(f"it has no `{column}`. {list_fields(values)}")
    value = values[column]
    messages = list(map(_read_message, as_list(value) if lists_turns(value) else [{"role": USER, "content": value}]))
    if "system" in values and (system := _read_message({"role": SYSTEM, "content": values["system"]})) not in messages:
        messages.insert(0, system)
    if not messages or [message["role"] for message in messages[:2]] == [SYSTEM, SYSTEM]:
        raise OraRLError(f"`{column}` must hold a prompt, which has one system message at most")
    if isinstance(values.get("input"), str) and not lists_turns(value) and values["input"] not in value:
        messages[-1]["content"] += f"\n\n{values['input']}"  # as in Alpaca
    text = "\n".join(message["content"] for message in messages)
    for name in filter(values.get, values):
        if name in _MEDIA or names.MORE_MEDIA.fullmatch(name):
            raise OraRLError(f"it has {name}, but demonstrations are text only")
        if name in _UNREAD and name != column and str(values[name]).strip() not in text:
            raise OraRLError(f"its `{name}` would not train. Put its text into `{column}`, or remove that field")
    return messages


def _read_message(message: Any) -> dict[str, str]:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        raise OraRLError(f"{excerpt(message)} is not a message with a `role` and a `content`")
    for name, value in message.items():
        if name in ("tool_calls", "function_call", "audio", *_MEDIA) and value:
            raise OraRLError(f"a message has `{name}`, but demonstrations are text only")
    if not isinstance(message.get("content"), str):
        raise OraRLError(f"a prompt or a message's `content` must be text, not {excerpt(message.get('content'))}")
    return {name: message[name] for name in ("role", "content", *REASONING_FIELDS) if message.get(name) is not None}


def _read_weight(weight: Any) -> float | None:
    if isinstance(weight, str):
        with contextlib.suppress(ValueError):
            weight = float(weight) if weight.strip() else None
    return validate("`weight`", weight, NonNegative | None)
