"""Computes 95% intervals over seeds, with Student's t distribution."""

import math
from collections.abc import Sequence
from statistics import fmean, variance
from typing import NamedTuple

from scipy.special import stdtrit

_UPPER_QUANTILE = 0.975


class Estimate(NamedTuple):
    value: float
    margin: float | None  # The interval reaches this far to each side. One seed gives no interval.

    def describe(self, form: str = ".3f") -> str:
        if self.margin is None:
            return format(self.value, form)
        return f"{self.value:{form}} \u00b1 {self.margin:.3f}"


def estimate_mean(scores: Sequence[float]) -> Estimate:
    """Return the mean of the seeds' scores. For example, 0.5, 0.6 and 0.7 give 0.6 with a margin of 0.248."""
    if len(scores) < 2:
        return Estimate(fmean(scores), None)
    return Estimate(fmean(scores), _margin(variance(scores) / len(scores), len(scores) - 1))


def estimate_lead(scores: Sequence[float], others: Sequence[float]) -> Estimate:
    """Return the difference of two means with Welch's interval, which lets each method have its own variance."""
    lead = fmean(scores) - fmean(others)
    if min(len(scores), len(others)) < 2:
        return Estimate(lead, None)
    ours = variance(scores) / len(scores)
    theirs = variance(others) / len(others)
    if ours + theirs == 0:
        return Estimate(lead, 0.0)
    degrees_of_freedom = (ours + theirs) ** 2 / (ours**2 / (len(scores) - 1) + theirs**2 / (len(others) - 1))
    return Estimate(lead, _margin(ours + theirs, degrees_of_freedom))


def _margin(variance_of_estimate: float, degrees_of_freedom: float) -> float:
    return float(stdtrit(degrees_of_freedom, _UPPER_QUANTILE)) * math.sqrt(variance_of_estimate)
