"""Writes a model's answers to a file, in such a way that an interrupted command goes on where it stopped.

Answers go to OUT.partial as they come, and to OUT, in the order of the prompts, once all have been asked for.
The prompts are chats, which `read_chats` makes from the samples of a data set in verl's layout.
"""

import contextlib
import json
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from filelock import FileLock, Timeout
from tqdm import tqdm

from orarl.errors import OraRLError
from orarl.samples.host_layouts import Keys, as_messages, declares_images, read_prompt
from orarl.samples.media import REMOTE
from orarl.samples.readers import read_records
from orarl.samples.records import Record
from orarl.samples.sample import Sample, digest, ground_truth

Fields = Mapping[str, Any]
Key = TypeVar("Key")

# If this many prompts are refused before the first answer, the command is at fault and not the prompts.
MOST_REFUSALS_AT_FIRST = 32


class Chat(NamedTuple):
    where: str  # its file and line, for errors
    messages: Sequence[Mapping[str, Any]]
    seed: int = 0  # of its response, at a temperature above 0


class Answer(NamedTuple):
    response: str
    finished: bool  # false if the token limit cut it off


class PromptRefused(OraRLError):
    """The model gives no answer to this prompt, such as one that exceeds its context, though it may answer others."""


class Answerer(Protocol):
    def check(self, chat: Chat) -> None: ...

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


class Written(NamedTuple):
    records: list[Fields | None]  # one for each chat, and None for one that got no answer
    refusals: list[PromptRefused]
    stored: int  # the number of records that an earlier command had written

    def describe_refusals(self) -> str:
        examples = " ".join(map(str, self.refusals[:3]))
        return f"{len(self.refusals)} prompt(s) got no answer. The same command asks only for those. {examples}"


def write_answers(
    out: Path,
    chats: Sequence[Chat],
    known: Sequence[Fields],
    model: Answerer,
    batch_size: int,
    *,
    remark: Callable[[], Fields] = dict,
    may_lack_some: bool = False,
) -> Written:
    """Ask for each answer that no earlier command stored. The caller must be the `sole_writer` of `out`.

    Args:
        known: each record's fields that are known before its answer, which an earlier record must match. The first
            field marks a record as ours. A record lacks the fields whose value is None.
        remark: gives further fields of each new record. An earlier record may lack them, but not contradict them.
        may_lack_some: write `out` even if some prompts were refused. OUT.partial then stays too.
    """
    if out.suffix.lower() != ".jsonl":
        raise OraRLError(f"--out must end in .jsonl, not {out.name}.")
    partial, remarks = out.with_name(f"{out.name}.partial"), remark()
    records = read_own_records(out, known, remarks)
    if out.exists() and not partial.exists():
        if None in records:
            raise OraRLError(f"{out} answers only some of these prompts. To add the rest, rename it to {partial}.")
        return Written(records, [], len(records))

    records = read_own_records(partial, known, remarks, may_be_torn=True)
    waiting = deque((number, chat) for number, chat in enumerate(chats) if records[number] is None)
    written = Written(records, [], len(chats) - len(waiting))
    for _, chat in tqdm(waiting, "Checking prompts", delay=5):
        model.check(chat)
    with partial.open("a+b") as file, tqdm(total=len(chats), initial=written.stored, unit=" answers") as bar:
        file.truncate(len(_whole_lines(partial.read_bytes())))
        for number, outcome in model.stream(waiting, batch_size):
            if isinstance(outcome, PromptRefused):
                written.refusals.append(outcome)
                if len(written.refusals) == min(MOST_REFUSALS_AT_FIRST, len(chats)) and not bar.n:
                    raise OraRLError(f"None of the first {len(written.refusals)} prompts got an answer. {outcome}")
                continue
            present = {key: value for key, value in known[number].items() if value is not None}
            records[number] = record = {**outcome._asdict(), **present, **remark()}
            file.write(as_line(record))
            file.flush()
            bar.update()

    if may_lack_some or not written.refusals:
        draft = out.with_name(f".{out.name}")
        with draft.open("wb") as file:
            file.writelines(as_line(record) for record in records if record is not None)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(out)
    if not written.refusals:
        partial.unlink()
    return written


def read_own_records(
    path: Path, known: Sequence[Fields], remarks: Fields, may_be_torn: bool = False
) -> list[Fields | None]:
    """Return each chat's record from an earlier run of the same command. Any other line is an error."""
    records: list[Fields | None] = [None] * len(known)
    if not path.exists():
        return records
    places: dict[str, deque[int]] = defaultdict(deque)  # A server's answers come in any order.
    for number, fields in enumerate(known):
        places[json.dumps(list(fields.values()))].append(number)
    content = path.read_bytes()
    for index, line in enumerate((_whole_lines(content) if may_be_torn else content).splitlines()):
        try:
            record = dict(json.loads(line))
        except (TypeError, ValueError):
            record = {}
        free = places[json.dumps(list(map(record.get, known[0])))]
        different = [key for key, value in remarks.items() if record.get(key, value) != value]
        if free and not different:
            records[free.popleft()] = record
            continue
        fields = known[min(index, len(known) - 1)]
        different += [key for key, value in fields.items() if json.dumps(record.get(key)) != json.dumps(value)]
        reason = f"has another {different[0]}" if different else "is one too many"
        if next(iter(fields)) in different:
            reason = "is not an answer"
        raise OraRLError(
            f"{path}, line {index + 1} {reason}, so this command did not write it. Choose another --out, or remove "
            "that file."
        )
    return records


def _whole_lines(content: bytes) -> bytes:
    return content[: content.rfind(b"\n") + 1]  # A kill may have torn the last line.


def as_line(record: Fields) -> bytes:
    return json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def read_chats(
    path: Path, keys: Keys, hint: str, as_sample: Callable[[Record], Any] | None = None
) -> Iterator[tuple[Chat, Sample]]:
    """Yield each record's chat and its sample. The first record that cannot be answered and scored is an error.

    Args:
        hint: a sentence that ends the error for a record in another layout.
        as_sample: turns a record of another layout into a sample of verl's.
    """
    has_declared_images = declares_images(path)
    for record in read_records(path, (keys.prompt,)):
        where = f"{path}, {record.place}"
        if record.error:
            raise OraRLError(f"{where}: {record.error}.")
        try:
            sample = as_sample(record) if as_sample else record.value
            _, media = read_prompt(sample, keys, has_declared_images)
            if ground_truth(sample) is None:
                raise OraRLError("it has no reward_model.ground_truth")
        except OraRLError as error:
            raise OraRLError(f"{where}: {error}. {hint}") from None
        if missing := [item for item in media if item.is_missing and not item.path.startswith(REMOTE)]:
            raise OraRLError(f"{where}: there is no file {missing[0]}. `orarl data check` lists all such rows.")
        yield Chat(where, as_messages(sample, keys)), sample


def derive_seed(seed: int, prompt_digest: str, attempt: int) -> int:
    """Return the seed of one response. It does not depend on the other prompts, and any server's integer holds it."""
    return int(digest([seed, prompt_digest, attempt]), 16) % 2**31
