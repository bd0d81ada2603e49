"""The stage that distils before RL. It runs in the host's own steps, with one rollout for each prompt and no reward.

A step's mean log-ratio of the student to the teacher estimates their KL on prompts that it has not yet trained on. The
stage follows that figure as imitation follows its held-back loss, and ends once it stops falling.
"""

import math
from dataclasses import dataclass, field
from statistics import fmean

from orarl.training.imitation.schedule import Plateau, shape_rate

_FEWEST_STEPS, _FEWEST_ROLLOUTS = 4, 128  # in each mean that is compared with the best one so far
_MOST = 0.75  # of the run's steps or time
OF_IMITATION_S_RATE = 0.5  # The gradient of sampled tokens is noisier than that of given ones.


@dataclass
class Distillation:
    is_over: bool = False
    steps: int = 0
    used: float = 0.0  # the share of the stage's allowance
    plateau: Plateau = field(default_factory=Plateau)
    recent: list[float] = field(default_factory=list)  # the KL of each step since the last comparison
    first: float | None = None  # the KL of the first step, and of the latest
    last: float | None = None
    began_at: float = 0.0  # the share of the run that was used before the stage

    @property
    def rate_factor(self) -> float:
        return self.plateau.factor * shape_rate(self.steps, min(self.used, 0.99))

    def observe(self, kl: float | None, prompts: int, progress: float) -> None:
        """Take a step's KL, which a skipped update lacks. `progress` is the share of the run that is now used."""
        self.steps += 1
        self.used = (progress - self.began_at) / (_MOST * max(1 - self.began_at, 1e-9))
        if kl is not None:
            self.first, self.last = kl if self.first is None else self.first, kl
            self.recent.append(kl)
        if len(self.recent) >= max(_FEWEST_STEPS, math.ceil(_FEWEST_ROLLOUTS / prompts)):
            self.plateau.observe(fmean(self.recent))
            self.recent = []
        self.is_over = self.plateau.is_reached or self.used >= 1

    def describe(self) -> str:
        change = "" if self.first is None else f" The KL to the teacher went from {self.first:.3f} to {self.last:.3f}."
        why = "the student has stopped gaining" if self.plateau.is_reached else "the rest of the run is for RL"
        return f"Distillation ends after {self.steps} steps, because {why}.{change}"
