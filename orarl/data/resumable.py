"""A file of a model's answers that an interrupted command goes on writing.

Rows go to OUT.partial as they come, and that becomes OUT at the end. So a file under its own name is whole.
"""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from tqdm import tqdm

from orarl.errors import OraRLError

Row = Mapping[str, Any]


def complete(out: Path, known: Sequence[Row], answer_from: Callable[[int], Iterable[Sequence[Row]]]) -> list[Row]:
    """Returns all its rows.

    Args:
        out: never overwritten.
        known: each row's fields that are known before its answer. The first says that the row is one of ours.
        answer_from: gives batches of the other fields, from this row on.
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
                rows = _own_rows(out, out.read_bytes(), known)
            finally:
                lock.unlink(missing_ok=True)
    except Timeout:
        raise OraRLError(f"Another command is writing {out}.") from None
    except OSError as error:
        raise OraRLError(f"Cannot write {out}: {error}") from None
    if len(rows) < len(known):
        raise OraRLError(f"{out} answers only some of these prompts. To add the rest, rename it to {partial}.")
    return rows


def _append_the_rest(
    partial: Path, known: Sequence[Row], answer_from: Callable[[int], Iterable[Sequence[Row]]]
) -> None:
    content = partial.read_bytes() if partial.exists() else b""
    whole_lines = content[: content.rfind(b"\n") + 1]  # a kill may have torn the last one
    done = len(_own_rows(partial, whole_lines, known))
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


def _own_rows(path: Path, content: bytes, known: Sequence[Row]) -> list[Row]:
    """The rows of an earlier run of this very command. Anything else in the file is an error, and stays there."""
    rows: list[Row] = []
    for number, line in enumerate(content.splitlines()):
        try:
            row = dict(json.loads(line))
        except (TypeError, ValueError):
            row = {}
        fields = known[min(number, len(known) - 1)]
        different = [key for key, value in fields.items() if json.dumps(row.get(key)) != json.dumps(value)]
        if different or number >= len(known):
            reason = f"has another {different[0]}" if different else "is one too many"
            reason = "is not an answer" if next(iter(fields)) in different else reason
            raise OraRLError(
                f"{path}, line {number + 1} {reason}, so this command did not write it. Choose another --out, or "
                "remove that file."
            )
        rows.append(row)
    return rows
