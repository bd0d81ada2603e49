"""Turns training samples into the rows that the first stage imitates."""

import itertools
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from orarl.oracles.oracle import OracleLedger
from orarl.samples.sample import Sample
from orarl.training.demonstration_stream import EncodedDemonstration
from orarl.training.imitation.host import Host
from orarl.training.prompt_builder import PromptBuilder
from orarl.training.rows import Prompt

_TEXT_ROWS_AT_ONCE = 128
_TOKENS_REMEMBERED = 50_000_000  # at four bytes each. A later epoch then need not replay and score these rows again.


class OracleRows(NamedTuple):
    prompts: list[Prompt]  # each with the verdict on its oracle
    rows: list[EncodedDemonstration | None]  # None where the oracle is unusable
    metrics: dict[str, float]

    @property
    def usable(self) -> list[EncodedDemonstration]:
        return [row for row in self.rows if row is not None]


def read_oracles(host: Host, builder: PromptBuilder, ledger: OracleLedger, samples: Sequence[Sample]) -> OracleRows:
    """Score the samples' oracles as a step would. The log names each one that is left out."""
    prompts = [builder.build(sample, to_imitate=True) for sample in samples]
    rows: list[EncodedDemonstration | None] = [None] * len(prompts)
    places = [place for place, prompt in enumerate(prompts) if prompt.has_oracle]
    replayed = host.replay([samples[n] for n in places], [prompts[n] for n in places]) if places else []
    for place, (score, row) in zip(places, replayed, strict=True):
        prompt = prompts[place]
        prompts[place] = prompt = replace(prompt, oracle=prompt.oracle.scored(score, prompt.reward_range[0]))
        rows[place] = row if prompt.has_oracle else None
    metrics = ledger.record([prompt.oracle for prompt in prompts], [prompt.task for prompt in prompts])
    return OracleRows(prompts, rows, metrics)


class OracleStream:
    """The usable oracles of some samples, epoch after epoch. Its `position` is all that a resumed run needs."""

    def __init__(
        self,
        read: Callable[[list[int]], OracleRows],
        seed: int,
        numbers: Sequence[int],
        held_back: Collection[EncodedDemonstration],
        position: int,
    ) -> None:
        """A copy of a held-back prompt of text is left out too, because it would make the measurements look better."""
        self._read, self._seed, self._numbers = read, seed, np.array(numbers)
        self._held_back = {row.prompt.tobytes() for row in held_back if row.media is None}
        self._has_media = any(row.media is not None for row in held_back)
        self._known: dict[int, EncodedDemonstration | None] = {}
        self._room = _TOKENS_REMEMBERED
        self._ahead: deque[EncodedDemonstration | None] = deque()
        self._order = itertools.islice(
            itertools.chain.from_iterable(map(self._shuffle, itertools.count())), position, None
        )
        self.position = position

    def take(self, count: int) -> list[EncodedDemonstration]:
        """Return the next rows. There are fewer only if a whole epoch holds fewer."""
        taken: list[EncodedDemonstration] = []
        for _ in range(len(self._numbers)):
            if not self._ahead:
                self._read_ahead(count if self._has_media else max(count, _TEXT_ROWS_AT_ONCE))
            self.position += 1
            if (row := self._ahead.popleft()) is not None:
                taken.append(row)
            if len(taken) == count:
                break
        return taken

    def _shuffle(self, epoch: int) -> list[int]:
        return list(np.random.RandomState([self._seed % 2**32, epoch]).permutation(self._numbers).tolist())

    def _read_ahead(self, count: int) -> None:
        numbers = list(itertools.islice(self._order, count))
        new = [number for number in dict.fromkeys(numbers) if number not in self._known]
        found = {}
        if new:
            rows = self._read(new).rows
            found = {n: None if self._is_held_back(row) else row for n, row in zip(new, rows, strict=True)}
        self._ahead += [found[number] if number in found else self._known[number] for number in numbers]
        for number, row in found.items():
            if row is None or (row.media is None and self._room > 0):
                self._known[number] = row
                self._room -= 0 if row is None else len(row.prompt) + len(row.response)

    def _is_held_back(self, row: EncodedDemonstration | None) -> bool:
        return row is not None and row.media is None and row.prompt.tobytes() in self._held_back
