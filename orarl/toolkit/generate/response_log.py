"""Keeps every response that a teacher has given, so that no later command asks for one of them again.

The file holds responses and no verdicts. They are judged anew whenever it is opened, so another reward function or
another student costs no request. A response is found by the digest of its prompt, so rows may be added or reordered.
"""

import json
import os
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from orarl.errors import OraRLError
from orarl.samples.sample import FORMAT_KEY, check_format
from orarl.toolkit.generate.answers import Answer, as_line

FORMAT = 1
_LINE_START = f'{{"{FORMAT_KEY}"'.encode()


class Sampling(NamedTuple):
    """How a command asks for responses."""

    teacher: str
    chat_template_kwargs: str  # as JSON
    max_tokens: int
    temperature: float
    seed: int


class _Entry(NamedTuple):
    prompt: str  # its digest
    attempt: int  # numbers the responses to one prompt at one temperature and seed, from 0
    sampling: Sampling
    answer: Answer


_ENTRY = TypeAdapter(_Entry)


class ResponseLog:
    def __init__(self, path: Path, sampling: Sampling) -> None:
        """Read the file, if it exists. The caller must hold a lock that keeps other commands from it."""
        self.path = path
        self.sampling = sampling
        self._entries: dict[str, list[_Entry]] = defaultdict(list)  # by the prompt's digest
        self.is_empty = True
        if path.exists():
            self._read()

    def answers(self, prompt: str) -> list[Answer]:
        return [entry.answer for entry in self._entries[prompt]]

    def next_attempt(self, prompt: str, most: int) -> int | None:
        """Return the first of `most` attempts that has not been made at this temperature and seed, if any."""
        made = {
            entry.attempt
            for entry in self._entries[prompt]
            if (entry.sampling.temperature, entry.sampling.seed) == (self.sampling.temperature, self.sampling.seed)
        }
        return next((attempt for attempt in range(most) if attempt not in made), None)

    def add(self, prompt: str, attempt: int, answer: Answer) -> None:
        fields = {FORMAT_KEY: FORMAT, **self.sampling._asdict(), "prompt": prompt, "attempt": attempt}
        with self.path.open("ab") as file:
            file.write(as_line(fields | answer._asdict()))
            file.flush()
            os.fsync(file.fileno())
        self._entries[prompt].append(_Entry(prompt, attempt, self.sampling, answer))
        self.is_empty = False

    def _read(self) -> None:
        with self.path.open("r+b") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)]):
                    file.truncate(file.tell() - len(line))  # A kill has torn the last line.
                    return
                entry = self._parse(line, f"{self.path}, line {number}")
                self.is_empty = False
                # A response that a lower limit cut off may end under this one, so it is asked for again.
                if entry.answer.finished or entry.sampling.max_tokens >= self.sampling.max_tokens:
                    self._entries[entry.prompt].append(entry)

    def _parse(self, line: bytes, where: str) -> _Entry:
        fix = "Choose another --out, or remove that file."
        try:
            fields: dict[str, Any] = dict(json.loads(line))
        except (TypeError, ValueError):
            fields = {}
        check_format(where, fields.get(FORMAT_KEY, FORMAT), FORMAT)
        sampling = [fields.get(name) for name in Sampling._fields]
        answer = [fields.get(name) for name in Answer._fields]
        try:
            entry = _ENTRY.validate_python([fields.get("prompt"), fields.get("attempt"), sampling, answer])
        except ValidationError:
            raise OraRLError(f"{where} is not a response that this command stored. {fix}") from None
        for name in ("teacher", "chat_template_kwargs"):
            stored, given = getattr(entry.sampling, name), getattr(self.sampling, name)
            if stored != given:
                raise OraRLError(f"{where} has the {name} {stored}, but this command has {given}. {fix}")
        return entry
