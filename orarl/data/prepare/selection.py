"""Decides, from their digests alone, which samples train, which are held out, and why the others are left out."""

import enum
import hashlib
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Digests = tuple[bytes, bytes, bytes]  # 16 bytes for a sample's prompt, 8 for its annotation and 8 for each of its files


class Fate(enum.IntEnum):
    """What becomes of a sample. In lower case, these are the kinds in the manifest."""

    TRAIN = 0
    HELD_OUT = 1
    DUPLICATE = 2
    MEDIA_CAP = 3
    OVER_QUOTA = 4
    SHARES_HELD_OUT_MEDIA = 5


_UNDECIDED = Fate.DUPLICATE  # Only a duplicate never has its turn, so it keeps this first fate.


class Candidates:
    """The digests of all usable samples, in about 50 bytes for each."""

    def __init__(self) -> None:
        self.sources = array("q")
        self.identities, self.annotations, self.media = bytearray(), bytearray(), bytearray()
        self.media_ends = array("q", [0])  # Sample i has the files from media_ends[i] to media_ends[i + 1].

    def all_have_media(self) -> bool:
        return bool(np.diff(self.media_ends).all())

    def add(self, source: int, samples: Iterable[Digests]) -> None:
        for identity, annotation, media in samples:
            self.sources.append(source)
            self.identities += identity
            self.annotations += annotation
            self.media += media
            self.media_ends.append(len(self.media) // 8)


def digest_sample(identity: bytes, annotation: str, files: Iterable[str]) -> Digests:
    return identity, _digest(annotation), b"".join(map(_digest, dict.fromkeys(files)))


class Selection(NamedTuple):
    fates: NDArray[np.int8]
    first: Ints  # the index of the first sample with the same prompt
    disagrees: NDArray[np.bool_]  # whether that sample has another annotation


def select(samples: Candidates, quotas: Sequence[int | None], held_out: int, cap: int | None, seed: int) -> Selection:
    """Shuffle the first sample of each prompt, hold some out, and then fill the quotas in the same order."""
    _, firsts, prompts = np.unique(np.frombuffer(samples.identities, "V16"), return_index=True, return_inverse=True)
    order = np.random.RandomState(seed).permutation(np.sort(firsts))  # Its stream is the same in every NumPy.
    available = np.bincount(np.asarray(samples.sources)[order], minlength=len(quotas)).tolist()
    wanted = [count if quota is None else min(quota, count) for quota, count in zip(quotas, available, strict=True)]
    picker = _Picker(samples, cap)
    if held_out:
        picker.hold_out(order, _apportion(held_out, wanted))
    for sample in order.tolist():
        if picker.fates[sample] == _UNDECIDED:
            picker.take(sample, Fate.TRAIN, wanted)
    first, annotations = firsts[prompts], np.frombuffer(samples.annotations, np.uint64)
    return Selection(np.frombuffer(picker.fates, np.int8), first, annotations != annotations[first])


class _Picker:
    def __init__(self, samples: Candidates, cap: int | None) -> None:
        self.fates = bytearray([_UNDECIDED]) * len(samples.sources)
        self._samples = samples
        self._cap = cap
        digests, numbers = np.unique(np.frombuffer(samples.media, np.uint64), return_inverse=True)
        self._files = array("q", numbers.astype(np.int64).tobytes())
        self._uses = [0] * len(digests)

    def take(self, sample: int, fate: Fate, wanted: list[int]) -> None:
        """Give the sample this fate, if its source wants more and its media are below the cap."""
        source, files = self._samples.sources[sample], self._files_of(sample)
        if not wanted[source]:
            self.fates[sample] = Fate.OVER_QUOTA if fate is Fate.TRAIN else Fate.SHARES_HELD_OUT_MEDIA
        elif self._cap and any(self._uses[file] >= self._cap for file in files):
            self.fates[sample] = Fate.MEDIA_CAP
        else:
            self.fates[sample] = fate
            wanted[source] -= 1
            for file in files:
                self._uses[file] += 1

    def hold_out(self, order: Ints, wanted: list[int]) -> None:
        """Hold out whole clusters of samples that share media while they fit, and then part of the smallest ones.

        To hold out 4 from clusters of 3, 5 and 2, it takes the 3 and then one of the 2. The other one is left out.
        """
        labels = self._label_clusters(order)
        _, starts, clusters, sizes = np.unique(labels, return_index=True, return_inverse=True, return_counts=True)
        by_cluster, ends = order[np.argsort(clusters, kind="stable")], np.cumsum(sizes)
        in_order, by_size = np.argsort(starts), np.lexsort((starts, sizes))
        for must_fit, turns in ((True, in_order), (False, by_size)):
            for cluster in turns.tolist():
                if not any(wanted):
                    return
                members = by_cluster[ends[cluster] - sizes[cluster] : ends[cluster]].tolist()
                counts = Counter(self._samples.sources[sample] for sample in members)
                if must_fit:
                    is_wanted = all(wanted[source] >= min(n, self._cap or n) for source, n in counts.items())
                else:
                    is_wanted = any(wanted[source] for source in counts)
                if is_wanted and self.fates[members[0]] == _UNDECIDED:
                    for sample in members:
                        self.take(sample, Fate.HELD_OUT, wanted)

    def _label_clusters(self, order: Ints) -> list[int]:
        """Give linked samples one label, by union-find: the files (a), (a, b), (b) and (c) make two clusters."""
        parents = list(range(len(self._uses)))

        def root(file: int) -> int:
            while parents[file] != file:
                parents[file] = parents[parents[file]]
                file = parents[file]
            return file

        for files in map(self._files_of, order.tolist()):
            for file in files[1:]:
                parents[root(file)] = root(files[0])
        return [root(files[0]) if (files := self._files_of(sample)) else -1 - sample for sample in order.tolist()]

    def _files_of(self, sample: int) -> Sequence[int]:
        return self._files[self._samples.media_ends[sample] : self._samples.media_ends[sample + 1]]


def _apportion(total: int, weights: Sequence[int]) -> list[int]:
    """Split `total` into whole shares in proportion to the weights: 5 by [20, 10] gives [3, 2]."""
    bounds = [total * sum(weights[:end]) // max(sum(weights), 1) for end in range(len(weights) + 1)]
    return np.diff(bounds).tolist()


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
