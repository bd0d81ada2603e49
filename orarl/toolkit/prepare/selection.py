"""Decides which samples train, which are held out, and why the others are left out. Repeated prompts count once."""

import enum
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from orarl.samples.sample import ground_truth, is_prepared
from orarl.tasks.registry import TASKS, read_truth
from orarl.tasks.task import AGREEING_OVERLAP, FULL_SCORE
from orarl.toolkit.check.judge import OracleJudge
from orarl.toolkit.prepare.own_reward import unpack
from orarl.toolkit.prepare.sources import Mixture

Ints = NDArray[np.int64]
MOST_TARGETS = 100  # Further annotations of one prompt are left out as duplicates.


class Digests(NamedTuple):
    identity: bytes  # of the prompt, in 16 bytes. All the others have 8.
    annotation: bytes
    media: bytes  # one for each file
    ties: bytes = b""  # one for each other thing that it must not share with a held-out sample, such as its question
    answered: bytes = b""  # one for each question that its earlier turns answer


class Fate(enum.IntEnum):
    """What becomes of a sample. In lower case, these are the kinds in the manifest."""

    TRAIN = 0
    HELD_OUT = 1
    DUPLICATE = 2
    MEDIA_CAP = 3
    OVER_QUOTA = 4
    SHARES_HELD_OUT_MEDIA = 5
    CONFLICT = 6


_UNDECIDED = Fate.DUPLICATE  # Only a duplicate never has its turn, so it keeps this first fate.


class _Lists:
    """A list of digests for each sample."""

    def __init__(self) -> None:
        self.digests, self.ends = bytearray(), array("q", [0])  # Sample i has those from ends[i] to ends[i + 1].

    def append(self, digests: bytes) -> None:
        self.digests += digests
        self.ends.append(len(self.digests) // 8)

    def as_pairs(self) -> tuple[Ints, NDArray[np.uint64]]:
        """Return each digest's sample, and the digests."""
        return np.repeat(np.arange(len(self.ends) - 1), np.diff(self.ends)), np.frombuffer(self.digests, np.uint64)


class Candidates:
    """The digests of all usable samples, in about 70 bytes for each."""

    def __init__(self) -> None:
        self.sources, self.identities, self.annotations = array("q"), bytearray(), bytearray()
        self.media, self.ties, self.answered = _Lists(), _Lists(), _Lists()

    def add(self, source: int, samples: Iterable[Digests]) -> None:
        for sample in samples:
            self.sources.append(source)
            self.identities += sample.identity
            self.annotations += sample.annotation
            for lists, digests in zip((self.media, self.ties, self.answered), sample[2:], strict=True):
                lists.append(digests)


def select(samples: Candidates, first: Ints, conflicts: Iterable[int], mixture: Mixture) -> NDArray[np.int8]:
    """Shuffle each prompt's first sample, hold some out, fill the quotas in the same order, and return the fates."""
    is_conflict = np.isin(first, list(conflicts))
    order = np.random.RandomState(mixture.seed).permutation(np.unique(first[~is_conflict]))  # as in every NumPy
    available = np.bincount(np.asarray(samples.sources)[order], minlength=len(mixture.sources)).tolist()
    wanted = [min(source.quota or count, count) for source, count in zip(mixture.sources, available, strict=True)]
    picker = _Picker(samples, mixture.max_per_media)
    if mixture.held_out:
        picker.hold_out(order, _apportion(mixture.held_out, wanted))
    for sample in order.tolist():
        if picker.fates[sample] == _UNDECIDED:
            picker.take(sample, Fate.TRAIN, wanted)
    return np.where(is_conflict, np.int8(Fate.CONFLICT), np.frombuffer(picker.fates, np.int8))


class _Picker:
    def __init__(self, samples: Candidates, cap: int | None) -> None:
        self.fates = bytearray([_UNDECIDED]) * len(samples.sources)
        self._samples, self._cap = samples, cap
        digests, numbers = np.unique(np.frombuffer(samples.media.digests, np.uint64), return_inverse=True)
        self._files = array("q", numbers.astype(np.int64).tobytes())
        self._uses = [0] * len(digests)

    def take(self, sample: int, fate: Fate, wanted: list[int]) -> None:
        """Give the sample this fate, if its source wants more and its media are below the cap."""
        source, ends = self._samples.sources[sample], self._samples.media.ends
        files = self._files[ends[sample] : ends[sample + 1]]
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
        """Hold out whole clusters, which share media or ties, while they fit, and then part of the smallest ones.

        To hold out 4 from clusters of 3, 5 and 2, it takes the 3 and then one of the 2. The other one is left out.
        """
        labels, is_given_away = _find_clusters(self._samples, order)
        order = order[~is_given_away[order]]
        _, starts, clusters, sizes = np.unique(
            labels[order], return_index=True, return_inverse=True, return_counts=True
        )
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


def _find_clusters(samples: Candidates, kept: Ints) -> tuple[Ints, NDArray[np.bool_]]:
    """Return each sample's cluster, and whether a sample of another cluster answers one of that cluster's questions."""
    from scipy.sparse import coo_array, csgraph

    count, (teller, told) = len(samples.sources), samples.answered.as_pairs()
    owners, digests = map(np.concatenate, zip(samples.ties.as_pairs(), samples.media.as_pairs(), strict=True))
    owners, digests = owners[is_kept := np.isin(owners, kept)], digests[is_kept]
    keys, firsts, numbers = np.unique(digests, return_index=True, return_inverse=True)
    links = coo_array((np.ones(len(owners)), (owners, owners[firsts][numbers])), (count, count))
    labels = csgraph.connected_components(links, directed=False)[1]
    is_asked = np.isin(told, keys) & np.isin(teller, kept)
    answered = labels[owners[firsts[np.searchsorted(keys, told[is_asked])]]]
    return labels, np.isin(labels, answered[answered != labels[teller[is_asked]]])


def _apportion(total: int, weights: Sequence[int]) -> list[int]:
    """Split `total` into whole shares in proportion to the weights: 5 by [20, 10] gives [3, 2]."""
    bounds = [total * sum(weights[:end]) // max(sum(weights), 1) for end in range(len(weights) + 1)]
    return np.diff(bounds).tolist()


class Repeats:
    """A sentence with two spans on two lines becomes one sample with two windows. With two labels it has a conflict."""

    def __init__(self, batches: Iterable[pa.RecordBatch], samples: Candidates, judge: OracleJudge | None) -> None:
        _, firsts, prompts = np.unique(np.frombuffer(samples.identities, "V16"), return_index=True, return_inverse=True)
        self.first = firsts[prompts]  # for each sample, the index of the first one with the same prompt
        self.conflicts: dict[int, tuple[Any, Any]] = {}  # two annotations that disagree, by that first sample
        self.truths: dict[int, str] = {}  # the joined annotations, by that first sample
        self.absorbed: set[int] = set()  # the samples whose annotations were joined to it
        annotations = np.frombuffer(samples.annotations, np.uint64)
        is_involved = annotations != annotations[self.first]
        is_involved[self.first[is_involved]] = True
        earliest, start = dict[int, Any](), 0
        for batch in batches if is_involved.any() else ():
            rows = np.flatnonzero(is_involved[start : start + len(batch)])
            involved = batch.drop_columns("images").take(rows).to_pylist()
            for index, sample in zip((start + rows).tolist(), map(unpack, involved), strict=True):
                known = earliest.setdefault(first := int(self.first[index]), sample)
                may_join = samples.sources[index] == samples.sources[first]
                if known is not sample and not self._agree(index, known, sample, may_join, judge):
                    self.conflicts.setdefault(first, (ground_truth(known), ground_truth(sample)))
            start += len(batch)

    def _agree(self, index: int, known: Any, other: Any, may_join: bool, judge: OracleJudge | None) -> bool:
        if judge is not None and not is_prepared(known):
            return judge.takes_oracle_of(known, other) or judge.takes_oracle_of(other, known)
        task, first = TASKS[known["data_source"]], int(self.first[index])
        one, two = (read_truth(task, ground_truth(s), s["extra_info"], s["data_source"]) for s in (known, other))
        if task.merge is None or task.store is None:
            least = FULL_SCORE if task.coordinates is None else AGREEING_OVERLAP
            return task.score(task.oracle(two), one) >= least or task.score(task.oracle(one), two) >= least
        one = task.parse(self.truths[first], {}) if first in self.truths else one
        if may_join and len(one) < MOST_TARGETS and (joined := task.merge(one, two)) != one:
            self.truths[first] = task.store(joined)
            self.absorbed.add(index)
        return True
