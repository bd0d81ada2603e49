"""Reads an oracle that is a list of chat messages, such as a recorded use of tools."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from orarl.samples.dialogues import read_reasoning
from orarl.samples.sample import message_text
from orarl.tasks.annotations import plain
from orarl.tasks.formats import END_THINK, THINK

Message = Mapping[str, Any]

_ROLES = ("system", "user", "assistant", "tool")


def read_dialogue(value: Any, prompt: Sequence[Message]) -> list[Message]:
    """Return the messages that follow the prompt, or none if the value is no list of messages, or JSON for one.

    The list may be the whole conversation. Its first messages are then the prompt's, and are left out.
    """
    messages = plain(value)
    if isinstance(messages, str) and messages.lstrip().startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            messages = json.loads(messages)
    if not isinstance(messages, list) or not all(isinstance(message, Mapping) for message in messages):
        return []
    messages = [{"content": "", **m, "role": str(m.get("role")).lower()} for m in messages]
    roles = [message["role"] for message in messages]
    if not set(roles) <= set(_ROLES):
        return []
    start = len(prompt) if roles[: len(prompt)] == [message["role"] for message in prompt] else 0
    return messages[roles.index("assistant", start) :] if "assistant" in roles[start:] else []


def is_one_answer(dialogue: Sequence[Message]) -> bool:
    return len(dialogue) == 1 and not dialogue[0].get("tool_calls")


def write_out(message: Message) -> str:
    """Return a message as text, with any reasoning in a think block before it."""
    reasoning = read_reasoning(message)
    return f"{THINK}{reasoning}{END_THINK}{message_text(message)}" if reasoning else message_text(message)


def write_transcript(dialogue: Sequence[Message]) -> str:
    """Return the dialogue as text for a person or a teacher, with a line for each message and each call of a tool."""
    lines = []
    for message in dialogue:
        lines += [write_out(message), *(json.dumps(call, default=str) for call in message.get("tool_calls") or ())]
    return "\n".join(filter(None, lines))
