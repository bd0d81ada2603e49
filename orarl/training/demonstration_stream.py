"""Demonstrations as weighted tokens, and which of them each step takes."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from orarl.config import PREFIX
from orarl.config.objective import OfflineSettings
from orarl.errors import OraRLError, suggest
from orarl.models.passes.packing import TokenRow
from orarl.models.response_form import read_response_form
from orarl.models.turns import encode_prompt, find_turn_end
from orarl.samples.demonstrations import Demonstration, read_demonstrations
from orarl.tasks.formats import END_THINK, THINK
from orarl.teachers.compatibility import Finding
from orarl.training.rows import Row, RowKind, RowNote


@dataclass(frozen=True, eq=False)
class EncodedDemonstration:
    where: str  # its file and line, or the sample whose oracle it is
    prompt: NDArray[np.int32]
    response: NDArray[np.int32]
    weight: float | None  # None until the stream gives it the default weight of a step or of the warm-up
    own: NDArray[np.bool_] | None = None  # In a dialogue, this marks the tokens of the model's own turns.
    positions: Tensor | None = None
    media: Any = None  # what the host's `Runner.read_media` needs, so that only one rank has to fetch the pixels

    def as_row(self, media: dict[str, Any] | None = None) -> Row:
        tokens = TokenRow(torch.tensor(self.prompt).long(), torch.tensor(self.response).long(), self.positions, media)
        nothing = torch.zeros_like(tokens.response, dtype=torch.bool)
        trained = ~nothing if self.own is None else torch.tensor(self.own)
        return Row(RowNote(self.where, RowKind.DEMONSTRATION), tokens, trained, sampled=nothing, weight=self.weight)

    @classmethod
    def of_oracle(cls, sample: str, row: TokenRow, own: Tensor, media: Any) -> "EncodedDemonstration":
        prompt, response = (np.array(tokens.tolist(), np.int32) for tokens in (row.prompt, row.response))
        mask = None if own.all() else np.array(own.tolist(), bool)
        positions = None if media is None or row.positions is None else row.positions.clone()
        return cls(f"{sample}, the oracle", prompt, response, 1.0, mask, positions, media)


class Encoder:
    """Turns a demonstration into the tokens that the student would read and write."""

    def __init__(self, student: Any, template_options: Mapping[str, Any], max_tokens: int) -> None:
        """`student` has a `tokenizer` and a `generation_config`. `max_tokens` limits prompt and response together."""
        self._tokenizer, self._template_options, self._max_tokens = student.tokenizer, template_options, max_tokens
        self._turn_end = find_turn_end(student.tokenizer, student.generation_config, template_options)
        self._form = read_response_form(student.tokenizer, template_options, self._turn_end)

    def encode(self, row: Demonstration, weight: float | None) -> EncodedDemonstration:
        prompt = encode_prompt(self._tokenizer, row.prompt, self._template_options, row.where)
        text = self._form.fit(f"{THINK}{row.reasoning}{END_THINK}{row.response}") if row.reasoning else row.response
        response = self._turn_end.encode(self._tokenizer, text, row.finished)
        if not response or self._turn_end.comes_early(response):
            raise OraRLError(f"{row.where}: the response is empty, or ends the model's turn before its own end.")
        if (length := len(prompt) + len(response)) > self._max_tokens:
            raise OraRLError(
                f"{row.where} takes {length} tokens, over data.max_prompt_length + data.max_response_length = "
                f"{self._max_tokens}. Raise one of them, or give the row a weight of 0: demonstrations are never cut."
            )
        return EncodedDemonstration(row.where, np.array(prompt, np.int32), np.array(response, np.int32), weight)


class DemonstrationStream:
    """The file's demonstrations, repeated without end. With a `seed`, each repetition has its own order.

    The stream has no state, so a resumed run needs only its step to find its place.
    """

    def __init__(self, settings: OfflineSettings, encoder: Encoder, prompts_per_step: int, seed: int | None) -> None:
        """Read the file, if the run has one, and raise for the first row that cannot train."""
        self._settings, self._batch_size = settings, settings.batch_size or prompts_per_step
        self._seed = None if seed is None else seed % 2**32
        self._all, self._silenced = ([], 0) if settings.path is None else _read(settings, encoder)
        if settings.warmup_steps and not self._all:
            raise OraRLError(f"{PREFIX}.offline.warmup_steps has nothing to train on: every row's weight is 0.")
        self._has_default_weight = bool(settings.weight or settings.preferred_weight)
        self._in_steps = [row for row in self._all if row.weight or self._has_default_weight]

    def for_warm_up(self, number: int) -> list[EncodedDemonstration]:
        return self._take(self._all, number, self._settings.weight if self._has_default_weight else 1.0)

    def for_step(self, step: int) -> tuple[list[EncodedDemonstration], dict[str, float]]:
        """Return the demonstrations of a step, which follow those of the warm-up, and its metrics."""
        if not self._in_steps:
            return [], {}
        batches = self._settings.warmup_steps + step
        metrics = {"offline/position": float(batches * self._batch_size)}
        return self._take(self._in_steps, batches - 1, self._settings.weight), metrics

    def describe(self) -> list[Finding]:
        if self._settings.path is None:
            return []
        count = f"Demonstrations: {len(self._all)} in {self._settings.path}"
        if self._silenced:
            count += f", beside {self._silenced} silenced"
        uses = []
        if self._settings.warmup_steps:
            uses.append(f"{self._settings.warmup_steps} warm-up step(s)")
        if self._in_steps:
            uses.append("each step")
        if not uses:
            return [("warn", f"{count}; none trains, as no weight is above 0. See {PREFIX}.offline.weight.")]
        return [("ok", f"{count}; {self._batch_size} at a time train in {' and in '.join(uses)}.")]

    def _take(self, rows: list[EncodedDemonstration], batch: int, default_weight: float) -> list[EncodedDemonstration]:
        taken = []
        for position in range(batch * self._batch_size, (batch + 1) * self._batch_size):
            repetition, place = divmod(position, len(rows))
            row = rows[place if self._seed is None else _shuffled(len(rows), self._seed, repetition)[place]]
            taken.append(replace(row, weight=default_weight) if row.weight is None else row)
        return taken


def _read(settings: OfflineSettings, encoder: Encoder) -> tuple[list[EncodedDemonstration], int]:
    """Return the demonstrations that train, and the number of those that a weight of 0 silences."""
    path = Path(os.path.expanduser(str(settings.path)))
    encoded, origins, silenced = [], set(), 0
    for row in tqdm(read_demonstrations(path), f"Reading {path.name}", unit=" rows", delay=5):
        origins.add(row.origin)
        origin_weight = None if row.origin is None else settings.origin_weights.get(row.origin)
        if 0 in (origin_weight, row.weight):
            silenced += 1
        else:
            encoded.append(encoder.encode(row, origin_weight if row.weight is None else row.weight))
    if not origins:
        raise OraRLError(f"{path} holds no demonstration.")
    known = [origin for origin in origins if origin is not None]
    for name in settings.origin_weights:
        if name not in known:
            hint = suggest(name, known) if known else "No row has an `origin`."
            raise OraRLError(f"{PREFIX}.offline.origin_weights names {name}, which is no origin in {path}. {hint}")
    return encoded, silenced


@functools.lru_cache(maxsize=1)
def _shuffled(count: int, seed: int, repetition: int) -> NDArray[np.intp]:
    return np.random.RandomState([seed, repetition]).permutation(count)  # NumPy never changes this generator's output
