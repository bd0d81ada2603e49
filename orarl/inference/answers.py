"""Chats, a model's answers to them, and writing those to a file."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tqdm import tqdm

from orarl.data.resumable import Fields, complete


class Chat(NamedTuple):
    where: str  # its file and line, for errors
    messages: Sequence[Mapping[str, Any]]


class Answer(NamedTuple):
    response: str
    finished: bool  # false if the token limit cut it off


class Answerer(Protocol):
    def check(self, chat: Chat) -> None: ...

    def answer(self, chats: Sequence[Chat]) -> list[Answer]: ...


def write_answers(
    out: Path, chats: Sequence[Chat], known: Sequence[Fields], model: Answerer, batch_size: int
) -> list[Fields]:
    """Write one line for each chat, and go on after an interruption. `known` holds each line's other fields."""

    def answer_from(done: int) -> Iterator[list[Fields]]:
        for chat in tqdm(chats[done:], "Checking prompts", delay=5):
            model.check(chat)
        batches = (model.answer(chats[start : start + batch_size]) for start in range(done, len(chats), batch_size))
        return ([answer._asdict() for answer in batch] for batch in batches)

    return complete(out, known, answer_from)
