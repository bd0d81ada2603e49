"""Finds the rows that cannot be planned: bad oracles, and groups that lost too many rollouts."""

import logging
from collections.abc import Sequence

import numpy as np

from orarl.algorithm.groups import Flags, Floats, Groups
from orarl.config import OraRLConfig, min_policy_rows
from orarl.errors import OraRLError
from orarl.oracles.oracle import OracleLedger, refuse_mostly_bad
from orarl.training.rows import Prompt

logger = logging.getLogger(__name__)


class Screen:
    def __init__(self, method: OraRLConfig) -> None:
        self._fewest_rollouts = min_policy_rows(method)
        self._ledger = OracleLedger()

    def find_usable_rows(
        self, prompts: Sequence[Prompt], groups: Groups, scores: Floats, is_first_step: bool
    ) -> tuple[Flags, dict[str, float]]:
        """Return a flag for each row, and metrics that count what is left out. The log names each case."""
        oracle_scores = groups.oracle_value(scores)
        oracles = [
            prompt.oracle.scored(float(score) if is_present else None, prompt.reward_range[0])
            for prompt, score, is_present in zip(prompts, oracle_scores, groups.has_oracle, strict=True)
        ]
        if is_first_step:
            refuse_mostly_bad(oracles)
        metrics = self._ledger.record(oracles)
        has_good_oracle = np.array([oracle.fault is None for oracle in oracles])
        is_beaten = has_good_oracle & (groups.policy.max(scores[~groups.is_oracle]) > oracle_scores)
        metrics["orarl/oracles_beaten"] = float(is_beaten.sum())

        is_short = groups.policy.sizes < self._fewest_rollouts
        if is_short.all():
            raise OraRLError(
                "So many rollouts failed that no group is left to train on. Their errors are logged above."
            )
        for number in np.flatnonzero(is_short):
            logger.warning("orarl: [%s] is left out, because too many of its rollouts failed.", groups.ids[number])
        metrics["orarl/groups_left_out"] = float(is_short.sum())

        is_bad_oracle = groups.is_oracle & ~has_good_oracle[groups.of_row]
        return ~is_short[groups.of_row] & ~is_bad_oracle, metrics
