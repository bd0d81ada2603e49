"""Reads the samples of a data set in verl's layout as chats that a model can answer."""

import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from orarl.data.media import REMOTE
from orarl.data.readers import read_records
from orarl.data.records import Record
from orarl.data.samples import Sample, ground_truth
from orarl.data.verl_layout import Keys, as_messages, declares_images, read_prompt
from orarl.errors import OraRLError
from orarl.inference.answers import Chat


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


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def derive_seed(seed: int, prompt_digest: str, attempt: int) -> int:
    """Return the seed of one response. It does not depend on the other prompts, and any server's integer holds it."""
    return int(digest([seed, prompt_digest, attempt]), 16) % 2**31
