"""Which usable rows are trained on, which are held out, and why the others are not. It sees only rows' digests."""

import enum
import hashlib
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Digests = tuple[bytes, bytes, bytes]  # 16 bytes for a row's prompt, 8 for its annotation and 8 for each of its files


class Fate(enum.IntEnum):
    """In lower case, these name the counts and the kinds of rows that are left out."""

    TRAIN = 0
    HELD_OUT = 1
    DUPLICATE = 2
    MEDIA_CAP = 3
    OVER_QUOTA = 4
    SHARES_HELD_OUT_MEDIA = 5


class Candidates:
    """About 50 bytes for each row."""

    def __init__(self) -> None:
        self.sources, self.media_ends = array("q"), array("q", [0])
        self.identities, self.answers, self.media = bytearray(), bytearray(), bytearray()

    def __len__(self) -> int:
        return len(self.sources)

    def has_text_rows(self) -> bool:
        return not np.diff(self.media_ends).all()

    def add(self, source: int, rows: Iterable[Digests]) -> None:
        for identity, answer, media in rows:
            self.sources.append(source)
            self.identities += identity
            self.answers += answer
            self.media += media
            self.media_ends.append(len(self.media) // 8)


def digest_row(identity: bytes, answer: str, files: Iterable[str]) -> Digests:
    return identity, _digest(answer), b"".join(map(_digest, dict.fromkeys(files)))


@dataclass(frozen=True)
class Selection:
    fates: NDArray[np.int8]
    first: Ints  # the first row with the same prompt
    disagrees: NDArray[np.bool_]  # with that row's annotation


def select(rows: Candidates, quotas: Sequence[int | None], held_out: int, cap: int | None, seed: int) -> Selection:
    _, firsts, kinds = np.unique(np.frombuffer(rows.identities, "V16"), return_index=True, return_inverse=True)
    first, answers = firsts[kinds], np.frombuffer(rows.answers, np.uint64)
    # RandomState's stream is the same in every release of NumPy.
    order = np.random.RandomState(seed).permutation(np.sort(firsts))
    picker = _Picker(rows, cap)
    available = np.bincount(np.asarray(rows.sources)[order], minlength=len(quotas)).tolist()
    wanted = [count if quota is None else min(quota, count) for quota, count in zip(quotas, available, strict=True)]
    if held_out:
        picker.hold_out(order, _apportion(held_out, wanted))
    for row in order.tolist():
        if picker.fates[row] == Fate.DUPLICATE:
            picker.take(row, Fate.TRAIN, wanted)
    return Selection(np.frombuffer(picker.fates, np.int8), first, answers != answers[first])


class _Picker:
    def __init__(self, rows: Candidates, cap: int | None) -> None:
        self.fates = bytearray([Fate.DUPLICATE]) * len(rows)  # until it is a row's turn
        self._sources, self._ends, self._cap = rows.sources, rows.media_ends, cap
        files, numbers = np.unique(np.frombuffer(rows.media, np.uint64), return_inverse=True)
        self._files, self._uses = array("q", numbers.astype(np.int64).tobytes()), [0] * len(files)

    def take(self, row: int, fate: Fate, wanted: list[int]) -> None:
        """Give the row this fate, if its source wants more and its media are below the cap."""
        source, files = self._sources[row], self._files_of(row) if self._cap else ()
        if not wanted[source]:
            self.fates[row] = Fate.OVER_QUOTA if fate is Fate.TRAIN else Fate.SHARES_HELD_OUT_MEDIA
        elif self._cap and any(self._uses[file] >= self._cap for file in files):
            self.fates[row] = Fate.MEDIA_CAP
        else:
            self.fates[row] = fate
            wanted[source] -= 1
            for file in files:
                self._uses[file] += 1

    def hold_out(self, order: Ints, wanted: list[int]) -> None:
        """Whole groups of rows that share media, while they fit. The smallest of the rest then make up the number."""
        labels = self._label_groups(order)
        _, starts, groups, sizes = np.unique(labels, return_index=True, return_inverse=True, return_counts=True)
        members, ends = order[np.argsort(groups, kind="stable")], np.cumsum(sizes)
        for must_fit, turns in ((True, np.argsort(starts)), (False, np.lexsort((starts, sizes)))):
            for group in turns.tolist():
                if not any(wanted):
                    return
                rows = members[ends[group] - sizes[group] : ends[group]].tolist()
                sources = [self._sources[row] for row in rows]
                fits = (all if must_fit else any)(
                    wanted[source] >= (min(sources.count(source), self._cap or len(rows)) if must_fit else 1)
                    for source in set(sources)
                )
                if fits and self.fates[rows[0]] == Fate.DUPLICATE:
                    for row in rows:
                        self.take(row, Fate.HELD_OUT, wanted)

    def _label_groups(self, order: Ints) -> list[int]:
        """The same label for rows that are linked by their media, however indirectly."""
        leaders = list(range(len(self._uses)))

        def leader(file: int) -> int:
            while leaders[file] != file:
                leaders[file] = file = leaders[leaders[file]]
            return file

        for row in order.tolist():
            if len(files := self._files_of(row)) > 1:
                for file in files[1:]:
                    leaders[leader(file)] = leader(files[0])
        return [leader(files[0]) if (files := self._files_of(row)) else -1 - row for row in order.tolist()]

    def _files_of(self, row: int) -> Sequence[int]:
        return self._files[self._ends[row] : self._ends[row + 1]]


def _apportion(total: int, weights: Sequence[int]) -> list[int]:
    """Whole shares in proportion to the weights."""
    bounds = [total * sum(weights[:end]) // max(sum(weights), 1) for end in range(len(weights) + 1)]
    return np.diff(bounds).tolist()


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
