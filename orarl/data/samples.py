"""Reads the fields of a sample, which is one record of a data set in the form that verl gives it."""

import json
from collections.abc import Mapping
from typing import Any, Protocol

from orarl.errors import excerpt
from orarl.tasks.annotations import plain

Sample = Mapping[str, Any]

CHOSEN_ANSWER = "orarl_answer"  # If the ground truth is a list or a record, a copy of its sample has one answer here.


class Judge(Protocol):
    """Knows the run's reward function, and finds the faults of oracles."""

    def judge(self, sample: Sample, is_trained: bool) -> tuple[str, str] | None: ...

    def scores_with_our_tasks(self, sample: Sample) -> bool: ...

    def complete_solution(self, sample: Sample, answer_format: str | None) -> tuple[str, str]: ...

    def takes_oracle_of(self, sample: Sample, other: Sample) -> bool: ...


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


def as_json(value: Any) -> str:
    """Return text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(plain(value), ensure_ascii=False, default=str)


def as_text(value: Any) -> str:
    """Return what `as_json` does, but the empty string for a null or blank value."""
    value = plain(value)
    is_blank = not value.strip() if isinstance(value, str) else value in (None, [], {}) or value != value
    return "" if is_blank else as_json(value)
