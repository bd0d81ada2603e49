"""Keeps the earlier steps of a log of JSON lines when a run resumes. The hosts would empty the file."""

import contextlib
import json
from pathlib import Path


def rewind(path: Path, step: int) -> None:
    """Cut the log after its last whole line of this step or an earlier one. A new run passes -1."""
    with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
        end = position = 0
        for line in file:
            position += len(line)
            with contextlib.suppress(ValueError, LookupError, TypeError):
                if json.loads(line)["step"] > step:
                    break
                end = position if line.endswith(b"\n") else end
        file.truncate(end)


def append(path: Path, line: str) -> None:
    """Add a whole line or, if the disk is full, nothing."""
    with path.open("ab", buffering=0) as file:
        end, rest = file.tell(), f"{line}\n".encode()
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError:
            file.truncate(end)
            raise
