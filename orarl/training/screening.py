"""Finds the rows that cannot be planned: bad oracles, and groups that lost all their rollouts."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from orarl.algorithm.advantages import ALIKE_WITHIN
from orarl.algorithm.groups import Flags, Floats, Groups
from orarl.oracles.oracle import SCORE_TOLERANCE, OracleLedger, refuse_mostly_bad
from orarl.training.rows import Prompt

logger = logging.getLogger(__name__)


class Screened(NamedTuple):
    prompts: list[Prompt]  # each with the verdict on its oracle
    is_usable: Flags  # (rows,)
    metrics: dict[str, float]


class Screen:
    def __init__(self) -> None:
        self.ledger = OracleLedger()

    def find_usable_rows(
        self,
        prompts: Sequence[Prompt],
        groups: Groups,
        scores: Floats,
        widths: Floats,
        is_success: Flags,
        is_first_step: bool,
    ) -> Screened:
        """Judge the oracles, and count what is left out. The log names each case.

        `widths` has the width of each row's reward range. An earlier success of the model is its group's oracle
        only if no rollout is a success this time.
        """
        oracle_scores = groups.oracle_value(scores)
        oracles = [
            prompt.oracle.scored(float(score) if is_present else None, prompt.reward_range[0])
            for prompt, score, is_present in zip(prompts, oracle_scores, groups.has_oracle, strict=True)
        ]
        judged = [replace(prompt, oracle=oracle) for prompt, oracle in zip(prompts, oracles, strict=True)]
        from_the_data = [prompt.replaced_oracle or prompt.oracle for prompt in judged]
        if is_first_step:
            refuse_mostly_bad(from_the_data)
        metrics = self.ledger.record(from_the_data, [prompt.task for prompt in prompts])
        is_own = np.array([prompt.replaced_oracle is not None for prompt in prompts])
        is_needless = is_own & (groups.sum(is_success) > 0)
        has_good_oracle = np.array([oracle.fault is None for oracle in oracles]) & ~is_needless
        metrics["orarl/oracles_own"] = float((is_own & has_good_oracle).sum())
        lead = groups.policy.max(scores[~groups.is_oracle]) - oracle_scores
        is_beaten = has_good_oracle & (lead > ALIKE_WITHIN * groups.max(widths) + SCORE_TOLERANCE)
        has_good_oracle &= ~is_beaten
        metrics["orarl/oracles_beaten"] = float(is_beaten.sum())

        is_short = groups.policy.sizes == 0
        for number in np.flatnonzero(is_short):
            logger.warning("orarl: [%s] is left out, because all of its rollouts failed.", groups.ids[number])
        metrics["orarl/groups_left_out"] = float(is_short.sum())

        is_bad_oracle = groups.is_oracle & ~has_good_oracle[groups.of_row]
        return Screened(judged, ~is_short[groups.of_row] & ~is_bad_oracle, metrics)
