"""Reads a record's dialogue: chat `messages`, or LLaVA's and ShareGPT's `conversations`."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from orarl.errors import OraRLError, excerpt
from orarl.samples.records import as_list
from orarl.tasks.annotations import read_annotation
from orarl.tasks.formats import write_json
from orarl.tasks.geometry import annotated_numbers

SYSTEM, USER, ASSISTANT = "system", "user", "assistant"
_MOST_TURNS = 200  # Each question repeats the turns before it, so the output grows with the square of this.

_ROLES = {"system": SYSTEM, "developer": SYSTEM, "user": USER, "human": USER}
_ROLES |= dict.fromkeys(("assistant", "gpt", "model", "bot"), ASSISTANT)
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_SPELT = re.compile(r"""\s*\[\s*\{\s*['"](?:role|content|from|value)['"]\s*:""")
_OBJECT = re.compile("<ref-object>(?P<names_a_box>(?=<bbox>))?|<bbox>")


class Turn(NamedTuple):
    role: str
    text: str  # The user's parts [{"text": "Find "}, {"type": "video", "video": "a.mp4"}] give "Find <video>".
    media: list[dict[str, Any]]  # those of its parts that are images or videos
    reasoning: str = ""


def lists_turns(value: Any) -> bool:
    """Return whether the value is a list, or a table's cell that spells a list of messages."""
    return isinstance(value, list) or (isinstance(value, str) and _SPELT.match(value) is not None)


def read_reasoning(message: Mapping[str, Any]) -> str:
    return str(next(filter(None, map(message.get, REASONING_FIELDS)), ""))


def read_turns(messages: Any, objects: Any = None) -> list[Turn]:
    """Return the turns, in which a system turn comes only first. `objects` is ms-swift's field of that name."""
    messages = as_list(messages)
    if len(messages) > _MOST_TURNS:
        raise OraRLError(f"a dialogue may have at most {_MOST_TURNS} turns, and it has {len(messages)}")
    turns = [_read_turn(message) for message in messages]
    if any(turn.role == SYSTEM for turn in turns[1:]):
        raise OraRLError("it has a system turn that is not its first")
    return turns if objects is None else _fill_objects(turns, read_annotation(objects))


def find_questions(turns: list[Turn]) -> list[int]:
    """Return the positions of the user's turns that are answered or that end the dialogue."""
    following = [turn.role for turn in turns[1:]] + [ASSISTANT]
    return [place for place, turn in enumerate(turns) if turn.role == USER and following[place] == ASSISTANT]


def find_reply(turns: list[Turn], question: int) -> Turn | None:
    roles = [turn.role for turn in turns[question + 1 : question + 3]]
    if roles == [ASSISTANT, ASSISTANT]:
        raise OraRLError("two turns of the assistant answer its question")
    return turns[question + 1] if roles else None


def _read_turn(message: Any) -> Turn:
    fields = message if isinstance(message, dict) else {}
    content = fields.get("content") if fields.get("content") is not None else fields.get("value")
    if not isinstance(content, str | list):
        raise OraRLError(f"{excerpt(message)} has neither `role` and `content`, nor `from` and `value`")
    speaker = str(fields.get("role") or fields.get("from")).strip().lower()
    if speaker not in _ROLES or fields.get("tool_calls"):
        raise OraRLError(f"the turn {excerpt(message)} is not a plain turn of the system, the user or the assistant")
    texts, media = [], []
    for part in [{"text": content}] if isinstance(content, str) else content:
        if isinstance(part, dict) and part.get("type") in ("image", "video") and _ROLES[speaker] == USER:
            texts.append(f"<{part['type']}>{part.get('text') or ''}")
            media.append(part)
        elif isinstance(part, dict) and isinstance(part.get("text"), str):
            texts.append(part["text"])
        else:
            raise OraRLError(f"the part {excerpt(part)} of a message is neither text nor the user's image or video")
    return Turn(_ROLES[speaker], "".join(texts), media, read_reasoning(fields))


def _fill_objects(turns: list[Turn], objects: Any) -> list[Turn]:
    """Put each name and box in the place of its placeholder: `Find <ref-object>.` becomes `Find the kettle.`"""
    if not isinstance(objects, dict):
        if any(_OBJECT.search(turn.text) for turn in turns):
            raise OraRLError(f"its `objects` must hold the lists `ref` and `bbox`, not {excerpt(objects)}")
        return turns
    if any(as_list(objects.get("image_id", []))):
        raise OraRLError("its `objects` lie in several images, and a box is measured in the first")
    boxes = [write_json(annotated_numbers(box, 4, "a box")) for box in as_list(objects.get("bbox", []))]
    values: dict[str, Iterator[Any]] = {"<ref-object>": iter(as_list(objects.get("ref", []))), "<bbox>": iter(boxes)}

    def fill(match: re.Match[str]) -> str:
        if (value := next(values[match[0]], None)) is None:
            raise OraRLError(f"it has more {match[0]} placeholders than its `objects` fill")
        return str(value) if match["names_a_box"] is None else f"<ref>{value}</ref>"

    filled = [turn._replace(text=_OBJECT.sub(fill, turn.text)) for turn in turns]
    for placeholder, remaining in values.items():
        if next(remaining, None) is not None:
            raise OraRLError(f"it has fewer {placeholder} placeholders than its `objects` fill")
    return filled
