"""Learns from a data source's first samples what a right and a wrong answer earn, before any weights load."""

import itertools
import math
from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

from orarl.config import PREFIX
from orarl.data.samples import Sample, as_text, describe, ground_truth
from orarl.errors import OraRLError
from orarl.oracles.finding import OracleText
from orarl.oracles.oracle import SCORE_TOLERANCE
from orarl.oracles.trials import Trials

PROBES = 4  # samples of each data source


class Probe(NamedTuple):
    sample: Sample
    text: OracleText
    score: float  # minus infinity if it has none


def measure_wrong_score(trials: Trials, probes: Sequence[Probe], reward_range: tuple[float, float]) -> float:
    """Return what one sample's oracle typically earns on another sample, where it is a wrong answer in the right form.

    That is 0.1 for a function that pays so much for the format. It is minus infinity if these samples cannot show it,
    as under a function that pays a good text well whatever the annotation.
    """
    scores, middle = [], sum(reward_range) / 2
    for one, other in itertools.pairwise(probes):
        if one.text != other.text and as_text(ground_truth(one.sample)) != as_text(ground_truth(other.sample)):
            score = trials.score(one.sample, [other.text])[0].rank
            if math.isfinite(score) and (score <= middle or score < min(one.score, other.score) - SCORE_TOLERANCE):
                scores.append(score)
    return median_low(scores or [-math.inf])


def refuse_unstated_range(probes: Sequence[Probe], reward_range: tuple[float, float]) -> None:
    """Raise if an oracle scores above the range that the run assumes, since every success would then be misjudged."""
    best, (lowest, highest) = max(probes, key=lambda probe: probe.score), reward_range
    if best.score > highest + SCORE_TOLERANCE:
        raise OraRLError(
            f"The oracle of [{describe(best.sample)}] scores {best.score:g}, but rewards are assumed to end at "
            f"{highest:g}. State your reward function's lowest and highest score, as in "
            f"++{PREFIX}.reward_range=[{lowest:g},{best.score:g}]"
        )
