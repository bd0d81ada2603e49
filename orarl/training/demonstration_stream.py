"""Demonstrations as weighted tokens, and which of them each step takes."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from orarl.config import PREFIX
from orarl.config.objective import OfflineSettings
from orarl.data.demonstrations import Demonstration, read_demonstrations
from orarl.errors import OraRLError, suggest
from orarl.models.turns import TurnEnd, encode_prompt


@dataclass(frozen=True, eq=False)
class Example:
    where: str
    prompt: NDArray[np.int32]
    response: NDArray[np.int32]
    weight: float | None  # None takes the default of the phase


@dataclass(frozen=True)
class Encoder:
    """The student's way from text to tokens."""

    tokenizer: Any
    template_options: Mapping[str, Any]
    turn_end: TurnEnd
    max_tokens: int

    def encode(self, row: Demonstration, weight: float | None) -> Example:
        prompt = encode_prompt(self.tokenizer, row.prompt, self.template_options, row.where)
        response = self.turn_end.encode(self.tokenizer, row.response, row.finished)
        if not response or self.turn_end.comes_early(response):
            raise OraRLError(f"{row.where}: the response is empty, or ends the model's turn before its own end.")
        if (length := len(prompt) + len(response)) > self.max_tokens:
            raise OraRLError(
                f"{row.where} takes {length} tokens, over data.max_prompt_length + data.max_response_length = "
                f"{self.max_tokens}. Raise one of them, or give the row a weight of 0: demonstrations are never cut."
            )
        return Example(row.where, np.array(prompt, np.int32), np.array(response, np.int32), weight)


def load_examples(settings: OfflineSettings, encoder: Encoder) -> tuple[list[Example], int]:
    """The demonstrations that a weight of 0 does not silence, and the number that it does."""
    path = Path(str(settings.path)).expanduser()
    examples, origins, silenced = [], set(), 0
    for row in tqdm(read_demonstrations(path), f"Reading {path.name}", unit=" rows", delay=5):
        origins.add(row.origin)
        of_origin = None if row.origin is None else settings.origin_weights.get(row.origin)
        if 0 in (of_origin, row.weight):
            silenced += 1
        else:
            examples.append(encoder.encode(row, of_origin if row.weight is None else row.weight))
    if not origins:
        raise OraRLError(f"{path} holds no demonstration.")
    known = [origin for origin in origins if origin is not None]
    for name in settings.origin_weights:
        if name not in known:
            hint = suggest(name, known) if known else "No row has an `origin`."
            raise OraRLError(f"{PREFIX}.offline.origin_weights names {name}, which is no origin in {path}. {hint}")
    return examples, silenced


def take(examples: list[Example], position: int, count: int, seed: int | None) -> list[Example]:
    """`count` examples from `position` of an endless stream, which a `seed` shuffles anew for each pass.

    The stream has no state, so a resumed run needs only its step to find its place.
    """
    places = (divmod(place, len(examples)) for place in range(position, position + count))
    return [examples[place if seed is None else _shuffled(len(examples), seed, lap)[place]] for lap, place in places]


@functools.lru_cache(maxsize=1)
def _shuffled(count: int, seed: int, lap: int) -> NDArray[np.intp]:
    return np.random.RandomState([seed, lap]).permutation(count)  # this generator's stream never changes
