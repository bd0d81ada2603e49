"""Writes a model's answers to a file, in such a way that an interrupted command goes on where it stopped.

Answers go to OUT.partial as they come, and that becomes OUT at the end. So a file under its own name is whole.
"""

import contextlib
import json
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from filelock import FileLock, Timeout
from tqdm import tqdm

from orarl.errors import OraRLError

Fields = Mapping[str, Any]
Key = TypeVar("Key")


class Chat(NamedTuple):
    where: str  # its file and line, for errors
    messages: Sequence[Mapping[str, Any]]
    seed: int = 0  # of its response, at a temperature above 0


class Answer(NamedTuple):
    response: str
    finished: bool  # false if the token limit cut it off


class PromptRefused(OraRLError):
    """The model cannot answer this prompt, such as one that exceeds its context, though it may answer others."""


class Answerer(Protocol):
    def check(self, chat: Chat) -> None: ...

    def answer(self, chats: Sequence[Chat]) -> list[Answer]: ...


class StreamingAnswerer(Answerer, Protocol):
    def stream(self, waiting: deque[tuple[Key, Chat]], size: int) -> Iterator[tuple[Key, Answer | PromptRefused]]:
        """Take `size` chats at a time from the left of `waiting`, and yield each key and outcome as it comes.

        The caller may add chats after any outcome. The stream ends when none is waiting or under way.
        """


@contextlib.contextmanager
def sole_writer(out: Path) -> Iterator[None]:
    """Make the folder of `out`, and keep other commands from writing `out` during the block."""
    lock = out.with_name(f"{out.name}.lock")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock, timeout=0):
            try:
                yield
            finally:
                lock.unlink(missing_ok=True)
    except Timeout:
        raise OraRLError(f"Another command is writing {out}.") from None
    except OSError as error:
        raise OraRLError(f"Cannot write {out}: {error}") from None


def write_answers(
    out: Path,
    chats: Sequence[Chat],
    known: Sequence[Fields],
    model: Answerer,
    batch_size: int,
    remark: Callable[[], Fields] = dict,
) -> list[Fields]:
    """Write a record for each chat that `out` still lacks, and return all of its records.

    Args:
        known: each record's fields that are known before its answer, which an earlier record must match. The first
            field marks a record as ours. A record lacks the fields whose value is None.
        remark: gives further fields of each new record, which an earlier record need not have.
    """
    if out.suffix.lower() != ".jsonl":
        raise OraRLError(f"--out must end in .jsonl, not {out.name}.")
    partial = out.with_name(f"{out.name}.partial")
    with sole_writer(out):
        if not out.exists():
            _append_the_rest(partial, chats, known, model, batch_size, remark)
            partial.rename(out)
        records = _own_records(out, out.read_bytes(), known)
    if len(records) < len(known):
        raise OraRLError(f"{out} answers only some of these prompts. To add the rest, rename it to {partial}.")
    return records


def _append_the_rest(
    partial: Path,
    chats: Sequence[Chat],
    known: Sequence[Fields],
    model: Answerer,
    size: int,
    remark: Callable[[], Fields],
) -> None:
    content = partial.read_bytes() if partial.exists() else b""
    whole_lines = content[: content.rfind(b"\n") + 1]  # A kill may have torn the last line.
    done = len(_own_records(partial, whole_lines, known))
    for chat in tqdm(chats[done:], "Checking prompts", delay=5):
        model.check(chat)
    with partial.open("ab") as file, tqdm(total=len(known), initial=done, unit=" answers") as bar:
        file.truncate(len(whole_lines))
        for start in range(done, len(chats), size):
            batch, remarks = model.answer(chats[start : start + size]), remark()
            for answer, fields in zip(batch, known[start : start + size], strict=True):
                present = {key: value for key, value in fields.items() if value is not None}
                line = json.dumps({**answer._asdict(), **present, **remarks}, ensure_ascii=False)
                file.write(line.encode(errors="backslashreplace") + b"\n")
            file.flush()
            os.fsync(file.fileno())
            bar.update(len(batch))


def _own_records(path: Path, content: bytes, known: Sequence[Fields]) -> list[Fields]:
    """Return the records of an earlier run of the same command. Anything else is an error, and stays in the file."""
    records: list[Fields] = []
    for index, line in enumerate(content.splitlines()):
        try:
            record = dict(json.loads(line))
        except (TypeError, ValueError):
            record = {}
        fields = known[min(index, len(known) - 1)]
        different = [key for key, value in fields.items() if json.dumps(record.get(key)) != json.dumps(value)]
        if different or index >= len(known):
            reason = f"has another {different[0]}" if different else "is one too many"
            if next(iter(fields)) in different:
                reason = "is not an answer"
            raise OraRLError(
                f"{path}, line {index + 1} {reason}, so this command did not write it. Choose another --out, or "
                "remove that file."
            )
        records.append(record)
    return records
