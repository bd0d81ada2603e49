"""Reads the fields of a sample, which is one record of a data set in the form that verl gives it."""

import json
from collections.abc import Mapping
from typing import Any

from orarl.errors import excerpt
from orarl.tasks.annotations import plain

Sample = Mapping[str, Any]

CHOSEN_ANSWER = "orarl_answer"  # If the ground truth is a list or a record, a copy of its sample has one answer here.


def describe(sample: Sample) -> str:
    """Return a name by which the user can find the sample in their file."""
    index = lookup(sample, "extra_info.index")
    where = f"{sample.get('data_source')}" + ("" if index is None else f", index {index}")
    return f"{where}, prompt {excerpt(message_text(sample['raw_prompt'][-1]), 120)}"


def message_text(message: Mapping[str, Any]) -> str:
    """Return a chat message without its images and videos."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else " ".join(part["text"] for part in content if part.get("text"))


def ground_truth(sample: Sample) -> Any:
    return lookup(sample, "reward_model.ground_truth")


def written_answer(sample: Sample) -> str:
    """Return the annotation as an oracle may spell it, or empty text if it is no answer."""
    return sample[CHOSEN_ANSWER] if CHOSEN_ANSWER in sample else as_text(ground_truth(sample))


def read_messages(sample: Sample) -> list[Mapping[str, Any]]:
    """Return the prompt's messages. A record has them under `prompt` until verl has read it."""
    messages = sample.get("raw_prompt", sample.get("prompt"))
    return [] if messages is None or isinstance(messages, str) else list(messages)


def question_text(sample: Sample) -> str:
    return "\n".join(map(message_text, read_messages(sample)))


def lookup(sample: Sample, key: str) -> Any:
    """Return the value of a column such as `solution` or `extra_info.solution`, or None."""
    if key in sample:
        return sample[key]
    column, _, rest = key.partition(".")
    return lookup(sample[column], rest) if isinstance(sample.get(column), Mapping) else None


def as_text(value: Any) -> str:
    """Return text as it is, any other value as JSON, and the empty string for a null or blank one."""
    value = plain(value)
    if isinstance(value, str):
        return value if value.strip() else ""
    is_null = value in (None, [], {}) or value != value  # pandas writes NaN into empty cells.
    return "" if is_null else json.dumps(value, ensure_ascii=False, default=str)
