"""Which prompts the first stage holds back, and what their scores before, during and after it say."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
from scipy.special import stdtrit

FEWEST_HELD_BACK, _MOST_HELD_BACK = 16, 256  # of one data source
_HELD_BACK_ONE_IN = 16
# The chances that noise alone counts as a fall of any source, and as a rise. To keep a worse model costs more.
_FALSE_FALL, _FALSE_RISE = 0.1, 0.05
_NOISE = 1 + 1e-6  # the whole reward of one prompt
_FIRST_LOOK = 1 / 32  # of the stage's allowance


def hold_back(sources: Sequence[str], most_rows: int, seed: int) -> dict[str, list[int]]:
    """Choose a sixteenth of each data source's samples, but fewer in a run that may imitate only `most_rows`."""
    names, of_sample = np.unique(sources, return_inverse=True)
    order = np.random.RandomState(seed % 2**32).permutation(len(sources))
    most = min(most_rows // (4 * len(names)), _MOST_HELD_BACK)
    chosen = {}
    for number, name in enumerate(names.tolist()):
        own = order[of_sample[order] == number]
        chosen[name] = own[: max(min(len(own) // _HELD_BACK_ONE_IN, most), FEWEST_HELD_BACK)].tolist()
    return chosen


@dataclass
class Source:
    """What the stage knows of one data source. A score is None where its response failed."""

    held_back: list[int]  # positions in the training data
    before: list[float | None]
    left_out_because: str = ""  # empty if the source is imitated
    width: float = 1.0  # of its reward range
    has_much_to_lose: bool = False  # The starting model earns a good part of the reward.
    is_bare: bool = False  # Most of its oracles are bare answers.
    guess: float | None = None  # If the model's long responses may be reasoning, what a constant answer scores.
    after: list[float | None] = field(default_factory=list)  # at the latest measurement

    @property
    def gains(self) -> list[float]:
        return self.gains_over(self.before)

    def gains_over(self, earlier: Sequence[float | None]) -> list[float]:
        pairs = zip(earlier, self.after, strict=True)
        return [(after - before) / self.width for before, after in pairs if before is not None and after is not None]

    @property
    def only_guesses(self) -> bool:
        """Whether a model that wrote long responses now answers directly, but no better than a constant would."""
        guess = self.guess
        return guess is not None and not is_clearly_positive([s - guess for s in self.after if s is not None])


@dataclass
class Lookout:
    """Measures the reward on the way, so that a harmful imitation costs only a small part of the run.

    A model may dip while it takes on a new style. So the stage gives up only on a source that has clearly fallen at two
    looks in a row, and has not clearly risen between them.
    """

    next_at: float = _FIRST_LOOK  # in shares of the allowance
    fallen: dict[str, list[float | None]] = field(default_factory=dict)  # with their scores at the last look
    gives_up: bool = False

    def is_due(self, sources: Mapping[str, Source], used: float) -> bool:
        return used >= self.next_at and any(source.has_much_to_lose for source in sources.values())

    def observe(self, sources: Mapping[str, Source], used: float) -> None:
        earlier, self.fallen = self.fallen, {name: sources[name].after for name in _find_fallen(sources)}
        twice = earlier.keys() & self.fallen.keys()
        self.gives_up = any(not is_clearly_positive(sources[name].gains_over(earlier[name])) for name in twice)
        is_in_doubt = any(sum(source.gains) < -_NOISE for source in sources.values())
        self.next_at = 2 * used if is_in_doubt else math.inf


@dataclass
class Verdict:
    reason: str = ""  # why the starting weights must return. It is empty if the imitation is kept.
    at_fault: list[str] = field(default_factory=list)  # the sources whose oracles did harm


def judge(sources: Mapping[str, Source]) -> Verdict:
    """Keep the imitation unless a source clearly fell, the whole fell, or bare answers did not clearly help."""
    imitated = {name: source for name, source in sources.items() if not source.left_out_because}
    if unmeasured := [name for name, source in imitated.items() if not source.gains]:
        return Verdict(f"no response could be scored afterwards on {', '.join(unmeasured)}", unmeasured)
    if fallen := _find_fallen(sources):
        # If a source fell that was not imitated, any of the others may have caused that.
        at_fault = fallen if set(fallen) <= imitated.keys() else list(imitated)
        return Verdict(f"the reward clearly fell on {', '.join(fallen)}", at_fault)
    # A few prompts seldom show a fall clearly. An imitation that loses on the whole has at least not helped.
    if sum(gain for source in imitated.values() for gain in source.gains) < -_NOISE:
        at_fault = [name for name, source in imitated.items() if sum(source.gains) < 0]
        return Verdict(f"the reward fell on the whole, through {', '.join(at_fault)}", at_fault)
    bare = {name: source for name, source in imitated.items() if source.is_bare}
    doubtful = {name: source for name, source in bare.items() if source.guess is not None}
    if failed := [name for name, s in doubtful.items() if s.only_guesses or not is_clearly_positive(s.gains)]:
        return Verdict(f"answering directly did not clearly beat the start and a guess on {', '.join(failed)}")
    if bare and not is_clearly_positive([gain for source in bare.values() for gain in source.gains]):
        return Verdict(f"the bare answers of {', '.join(bare)} did not clearly raise the reward")
    return Verdict()


def _find_fallen(sources: Mapping[str, Source]) -> list[str]:
    chance = _FALSE_FALL / len(sources)
    return [name for name, source in sources.items() if is_clearly_positive([-gain for gain in source.gains], chance)]


def is_clearly_positive(differences: Sequence[float], chance: float = _FALSE_RISE) -> bool:
    """Return whether a one-sided t-test finds the mean above 0."""
    if len(differences) < 2:
        return False
    error = float(np.std(differences, ddof=1)) / math.sqrt(len(differences))
    return bool(fmean(differences) > stdtrit(len(differences) - 1, 1 - chance) * error + 1e-9)


def mean_score(scores: Sequence[float | None]) -> float:
    known = [score for score in scores if score is not None]
    return fmean(known) if known else math.nan
