"""Writes a model's answers to a file, in such a way that an interrupted command goes on where it stopped.

Answers go to OUT.partial as they come, and that becomes OUT at the end. So a file under its own name is whole.
"""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from tqdm import tqdm

from orarl.errors import OraRLError

Fields = Mapping[str, Any]
AnswerFrom = Callable[[int], Iterable[Sequence[Fields]]]


def complete(out: Path, known: Sequence[Fields], answer_from: AnswerFrom) -> list[Fields]:
    """Write the records that `out` still lacks, and return all of its records.

    Args:
        known: each record's fields that are known before its answer. The first field marks a record as ours.
        answer_from: yields batches of the other fields, from the record with the given index on.
    """
    if out.suffix.lower() != ".jsonl":
        raise OraRLError(f"--out must end in .jsonl, not {out.name}.")
    partial, lock = out.with_name(f"{out.name}.partial"), out.with_name(f"{out.name}.lock")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock, timeout=0):
            try:
                if not out.exists():
                    _append_the_rest(partial, known, answer_from)
                    partial.rename(out)
                records = _own_records(out, out.read_bytes(), known)
            finally:
                lock.unlink(missing_ok=True)
    except Timeout:
        raise OraRLError(f"Another command is writing {out}.") from None
    except OSError as error:
        raise OraRLError(f"Cannot write {out}: {error}") from None
    if len(records) < len(known):
        raise OraRLError(f"{out} answers only some of these prompts. To add the rest, rename it to {partial}.")
    return records


def _append_the_rest(partial: Path, known: Sequence[Fields], answer_from: AnswerFrom) -> None:
    content = partial.read_bytes() if partial.exists() else b""
    whole_lines = content[: content.rfind(b"\n") + 1]  # A kill may have torn the last line.
    done = len(_own_records(partial, whole_lines, known))
    batches = answer_from(done)
    with partial.open("ab") as file, tqdm(total=len(known), initial=done, unit=" answers") as bar:
        file.truncate(len(whole_lines))
        for batch in batches:
            for fields, answer in zip(known[done:], batch, strict=False):
                line = json.dumps({**answer, **fields}, ensure_ascii=False)
                file.write(line.encode(errors="backslashreplace") + b"\n")
            file.flush()
            os.fsync(file.fileno())
            done += len(batch)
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
