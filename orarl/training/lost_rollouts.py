"""Counts the rollouts that failed or got no score, and stops a run that keeps losing many."""

import logging
from collections.abc import Sequence

import numpy as np

from orarl.algorithm.groups import Ints
from orarl.errors import OraRLError
from orarl.training.rows import Prompt

logger = logging.getLogger(__name__)

# The rows that fail are seldom a fair draw, as they may be the longest. So such a share biases what is learnt.
_MANY, _STEPS_IN_A_ROW = 0.2, 3
_NAMED = 5  # samples in a step


class LostRollouts:
    def __init__(self) -> None:
        self._bad_steps = 0

    def record(self, prompts: Sequence[Prompt], arrived: Ints, asked: Sequence[int]) -> dict[str, float]:
        """`arrived` and `asked` count each prompt's rollouts."""
        lost = np.maximum(np.array(asked) - arrived, 0)
        if not arrived.any():
            raise OraRLError("Every rollout failed, so no group is left to train on. Their errors are logged above.")
        summary = f"{lost.sum()} of the step's {sum(asked)} rollouts failed or got no score"
        names = "; ".join(f"{lost[n]} of [{prompts[n].oracle.sample}]" for n in np.flatnonzero(lost)[:_NAMED])
        self._bad_steps = self._bad_steps + 1 if lost.sum() > _MANY * sum(asked) else 0
        if self._bad_steps == _STEPS_IN_A_ROW:
            raise OraRLError(
                f"{summary}, and over {_MANY:.0%} did in each of the last {_STEPS_IN_A_ROW} steps. "
                f"Among them: {names}. Their errors are logged above. Give every response a finite number as its score."
            )
        if lost.any():
            logger.warning("orarl: %s, and are left out. Among them: %s.", summary, names)
        return {"orarl/rollouts_lost": float(lost.sum())}
