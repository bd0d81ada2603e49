"""Keeps each prompt's latest rollout with the full score, to be its oracle when a later group fails."""

import hashlib
import itertools
import json
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from numpy.typing import NDArray

from orarl.errors import OraRLError
from orarl.samples.sample import FORMAT_KEY, Sample, check_format, ground_truth, lookup
from orarl.tasks.annotations import plain

FORMAT = 1
_SCHEMA = pa.schema({"prompt": pa.binary(), "tokens": pa.large_list(pa.int32())}, metadata={FORMAT_KEY: str(FORMAT)})
_ENTRY_COST = 96  # An entry's key and bookkeeping take about as much memory as this many tokens.
# Parquet's writer and reader need several times the memory of what they are given.
_TOKENS_AT_ONCE, _ROWS_AT_ONCE = 500_000, 128


def identify_prompt(sample: Sample, oracle_text: str) -> bytes:
    """Return a key that is the same for this sample in every epoch and after a resume, and differs for other media.

    It includes the annotation and the oracle's text, so that repairing either in the data ends the use of a success.
    """
    parts = [sample.get("data_source"), lookup(sample, "extra_info.index"), sample["raw_prompt"]]
    text = json.dumps([*parts, ground_truth(sample), oracle_text], default=_as_json)
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def _as_json(value: Any) -> Any:
    if hasattr(value, "getbands"):  # an image that PIL has opened
        value = value.tobytes()
    if isinstance(value, bytes):
        return hashlib.blake2b(value).hexdigest()
    simple = plain(value)
    return str(value) if simple is value else simple


class SuccessStore:
    """Holds at most `most_tokens`. When it is full, the prompts whose last success is the oldest are forgotten."""

    def __init__(self, most_tokens: int) -> None:
        self._room = most_tokens
        self._responses: OrderedDict[bytes, NDArray[np.int32]] = OrderedDict()  # the oldest comes first
        self.forgotten = 0

    def __len__(self) -> int:
        return len(self._responses)

    def get(self, prompt: bytes) -> list[int] | None:
        tokens = self._responses.get(prompt)
        return None if tokens is None else list(tokens.tolist())

    def put(self, prompt: bytes, tokens: Sequence[int] | NDArray[np.int32]) -> None:
        self.remove(prompt)
        self._responses[prompt] = np.array(tokens, np.int32)
        self._room -= len(tokens) + _ENTRY_COST
        while self._room < 0:
            self.remove(next(iter(self._responses)))
            self.forgotten += 1

    def remove(self, prompt: bytes) -> None:
        if prompt in self._responses:
            self._room += len(self._responses.pop(prompt)) + _ENTRY_COST

    def save(self, path: Path) -> None:
        sizes = itertools.accumulate(len(tokens) + _ENTRY_COST for tokens in self._responses.values())
        with pyarrow.parquet.ParquetWriter(path, _SCHEMA) as writer:
            for _, part in itertools.groupby(self._responses, lambda _: next(sizes) // _TOKENS_AT_ONCE):
                prompts = list(part)
                writer.write_table(pa.table([prompts, [self._responses[key] for key in prompts]], schema=_SCHEMA))

    def load(self, path: Path) -> None:
        try:
            with pyarrow.parquet.ParquetFile(path, buffer_size=2**20) as file:
                version = (file.schema_arrow.metadata or {}).get(FORMAT_KEY.encode(), b"none")
                check_format(path, version.decode(), FORMAT)
                for rows in file.iter_batches(_ROWS_AT_ONCE, use_threads=False):
                    for prompt, tokens in zip(rows["prompt"].to_pylist(), rows["tokens"], strict=True):
                        self.put(prompt, tokens.values.to_numpy())
        except OraRLError:
            raise
        except (OSError, ValueError) as error:
            raise OraRLError(f"Cannot read {path}: {error} Remove that file to resume without it.") from None
