"""Spends a step's budget of rollouts in rounds, on the groups that need them.

Every group gets a first round. A group without an oracle gets further rounds until one of its rollouts has the full
score. The budget is `rollout.n` for each prompt, shared by all of them. With `rollout.n=8` and rounds of 4:

    prompt                  first round   second     third      rollouts
    with an oracle          fails                                4
    without one             succeeds                             4
    without one             fails         fails      succeeds   12      the mean is 6.7

Each group goes on as soon as its own round ends, so a slow group leaves the sampler no idle time. Where the budget is
short, every second round comes before any third, and earlier prompts come first. A round waits only if the groups ahead
of it might still use the budget up. The outcome therefore does not depend on the order in which rounds end, which would
favour short responses and make a run unrepeatable.
"""

import math
from collections.abc import Sequence

import numpy as np

from orarl.config import SamplingSettings
from orarl.oracles.oracle import SCORE_TOLERANCE
from orarl.training.rows import Prompt

UNSCORED = -math.inf  # This stands for the score of a rollout that a reward model will read after all rounds.
_MOST_SHARES = 2  # One group may use this many times `rollout.n`.


class Rounds:
    def __init__(self, settings: SamplingSettings, rollouts: int, prompts: Sequence[Prompt]) -> None:
        """Begin a step whose first rounds are all under way. `rollouts` is the host's `rollout.n`."""
        self.size = settings.first_round(rollouts)
        self._full_scores = [prompt.reward_range[1] for prompt in prompts]
        self._budget = rollouts * len(prompts) // self.size  # in rounds
        self._most_rounds = _MOST_SHARES * rollouts // self.size
        self._begun = np.ones(len(prompts), int)  # the rounds that each group has begun
        self._is_sampling = np.ones(len(prompts), bool)
        self._may_go_on = np.array([settings.adaptive and prompt.oracle.fault is not None for prompt in prompts])

    @property
    def is_sampling(self) -> bool:
        return bool(self._is_sampling.any())

    @property
    def has_further_rounds(self) -> bool:
        """Whether any group may need more than its first round."""
        return bool(self._may_go_on.any()) and self._budget > len(self._begun)

    def end(self, group: int, scores: Sequence[float]) -> None:
        """Record the scores of a group's round that has ended. A round that returned no rollout is its last."""
        self._is_sampling[group] = False
        if not len(scores) or max(scores) >= self._full_scores[group] - SCORE_TOLERANCE:
            self._may_go_on[group] = False

    def begin_next(self) -> list[int]:
        """Return the groups whose next round begins now."""
        # These tables have a row for each round and a column for each group, so they read in the order of priority.
        numbers = np.arange(self._most_rounds)[:, None]
        is_claimed = (numbers < self._begun) | self._may_go_on
        fits = np.cumsum(is_claimed).reshape(is_claimed.shape) <= self._budget
        begins = (fits & (numbers == self._begun)).any(0) & self._may_go_on & ~self._is_sampling
        self._begun += begins
        self._is_sampling |= begins
        return list(np.flatnonzero(begins).tolist())
