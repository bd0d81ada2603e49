"""Decides how many rollouts each prompt gets before a step samples, so that no sampling waits for another's result.

A group is *solved* if all its rollouts have the full score, and *stuck* if they all have the same lower score. Only
a group that is neither teaches anything without an oracle. With `rollout.n=8`, the first line that fits decides:

    the prompt                                                         rollouts
    was solved at each of its last two visits                          1
    has an oracle                                                      2
    was stuck at its last visit                                        8, and up to 16 if the budget allows
    has been visited, or most groups of its source were not stuck      4
    is any other                                                       8

The one rollout of a solved prompt keeps the logged reward honest, and shows when the model forgets. A stuck prompt
without an oracle comes back in the next step, once, if the budget allows. That is `rollout.n` for each new prompt.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from orarl.algorithm.groups import Flags, Floats, Groups
from orarl.config import SamplingSettings
from orarl.errors import OraRLError
from orarl.oracles.oracle import SCORE_TOLERANCE
from orarl.samples.sample import FORMAT_KEY, Sample, check_format
from orarl.training.rows import Prompt

FORMAT = 1
_STUCK, _VARIED, _SOLVED, _SOLVED_TWICE = range(4)
_MOST_SHARES = 2  # One group may have this many times `rollout.n`.
_GROUPS_REMEMBERED = 64  # of each data source


class Allotted(NamedTuple):
    prompts: list[Prompt]  # the new ones, and then those that come back
    rollouts: list[int]


@dataclass
class Visits:
    outcomes: dict[bytes, int] = field(default_factory=dict)  # by the prompt's key
    stuck: dict[str, tuple[float, float]] = field(default_factory=dict)  # each source's stuck groups, and all of them
    returning: list[Sample] = field(default_factory=list)

    def allot(
        self, prompts: Sequence[Prompt], returning: Sequence[Prompt], settings: SamplingSettings, budget: int
    ) -> Allotted:
        """Plan a step. `returning` are the prompts of `self.returning`, and `budget` is the host's `rollout.n`."""
        rollouts = [self._count_rollouts(prompt, settings, budget) for prompt in prompts]
        spare, chosen, keys = budget * len(prompts) - sum(rollouts), list(prompts), {prompt.key for prompt in prompts}
        for place, prompt in enumerate(prompts):
            if self.outcomes.get(prompt.key) == _STUCK and not prompt.has_oracle:
                more = min((_MOST_SHARES - 1) * budget, spare)
                rollouts[place] += more
                spare -= more
        for prompt in returning:
            if spare >= budget > 1 and prompt.key not in keys:
                chosen.append(replace(prompt, has_returned=True))
                rollouts.append(budget)
                spare -= budget
        return Allotted(chosen, rollouts)

    def _count_rollouts(self, prompt: Prompt, settings: SamplingSettings, budget: int) -> int:
        """Return a prompt's own number, which needs no share of any other prompt's budget."""
        outcome, (stuck, seen) = self.outcomes.get(prompt.key), self.stuck.get(prompt.task, (0, 0))
        if outcome == _SOLVED_TWICE:
            return 1
        if prompt.has_oracle:
            return min(settings.round_size, budget)
        is_promising = 2 * stuck < seen if outcome is None else outcome != _STUCK
        return min(max(budget // 2, 4), budget) if is_promising else budget

    def observe(self, prompts: Sequence[Prompt], rollouts: Groups, scores: Floats, is_success: Flags) -> None:
        """Record a step's outcomes. The `prompts` hold the verdicts on their oracles."""
        is_solved = rollouts.sum(is_success) == rollouts.sizes
        is_alike = rollouts.max(scores) + rollouts.max(-scores) <= SCORE_TOLERANCE
        self.returning = []
        for number in np.flatnonzero(rollouts.sizes).tolist():
            prompt, is_stuck = prompts[number], bool(is_alike[number] and not is_solved[number])
            if is_solved[number]:
                self.outcomes[prompt.key] = _SOLVED_TWICE if self.outcomes.get(prompt.key, 0) >= _SOLVED else _SOLVED
            else:
                self.outcomes[prompt.key] = _STUCK if is_stuck else _VARIED
            if prompt.has_returned or prompt.has_oracle:
                continue
            stuck, seen = self.stuck.get(prompt.task, (0, 0))
            fading = _GROUPS_REMEMBERED / max(seen + 1, _GROUPS_REMEMBERED)
            self.stuck[prompt.task] = fading * (stuck + is_stuck), fading * (seen + 1)
            if is_stuck:
                self.returning.append(prompt.sample)

    def save(self, path: Path) -> None:
        torch.save({FORMAT_KEY: FORMAT, **vars(self)}, path)

    @classmethod
    def load(cls, path: Path) -> "Visits":
        """The samples may hold any object of a data set, so this unpickles them, as the hosts do their data's state."""
        try:
            saved = torch.load(path, weights_only=False)
        except Exception as error:  # Unpickling may raise anything.
            raise OraRLError(f"Cannot read {path}: {error!r}. Remove that file to resume without it.") from None
        check_format(path, saved.pop(FORMAT_KEY), FORMAT)
        return cls(**saved)
