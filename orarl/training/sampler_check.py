"""Compares the sampler's log-probs with the actor's, on the first group of each kind of prompt, before it trains.

The two hold the same weights, so they differ by rounding alone unless one of them reads another prompt or model.
"""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from orarl.config import PREFIX
from orarl.errors import OraRLError
from orarl.models.passes.packing import TokenRow
from orarl.training.rows import Prompt, RowKind, ScoredRows
from orarl.training.self_check import ROWS, shorten

logger = logging.getLogger(__name__)

_FEWEST_SAMPLED = 16  # Fewer count as this many, or a few tokens' rounding could pass for a fault.


class Sampled(NamedTuple):
    tokens: TokenRow
    log_probs: Tensor  # the sampler's
    mask: Tensor  # true on the sampler's tokens, and false on those of tools


class SamplerCheck:
    def __init__(
        self,
        read: Callable[[int], Sampled | None],
        run_actor: Callable[[list[TokenRow]], Sequence[Tensor]],
        limit: float,
        is_renormalised: bool,
    ) -> None:
        """`read` returns a row by its number, or None if older weights sampled it.

        `is_renormalised` says that top_p or top_k has raised the sampler's log-probs.
        """
        self._read, self._run_actor, self._limit, self._is_renormalised = read, run_actor, limit, is_renormalised
        self._checked: set[str] = set()

    def check(self, rows: ScoredRows) -> dict[str, float]:
        """Raise if the two disagree on the longest prompt of a kind that is new. Return the metrics."""
        kinds, gaps = np.array([prompt.media or "text" for prompt in rows.prompts])[rows.prompt_of_row], []
        is_sampled = np.array([kind is RowKind.SAMPLED for kind in rows.kinds])
        for kind in sorted(set(kinds[is_sampled].tolist()) - self._checked):
            group = rows.prompt_of_row[(rows.prompt_lengths * is_sampled * (kinds == kind)).argmax()]
            numbers = np.flatnonzero(is_sampled & (rows.prompt_of_row == group))[:ROWS].tolist()
            # An agent loop that makes up a response gives it zeros.
            if rollouts := [row for row in map(self._read, numbers) if row is not None and row.log_probs.any()]:
                gaps.append(self._measure(rollouts))
                self._judge(gaps[-1], kind, rows.prompts[group])
                self._checked.add(kind)
        return {"guards/sampler_gap": max(gaps)} if gaps else {}

    def _measure(self, rollouts: Sequence[Sampled]) -> float:
        """Return the mean absolute difference of a token's log-probs."""
        actor = self._run_actor([shorten(row.tokens) for row in rollouts])
        pairs = zip(actor, rollouts, strict=True)
        gaps = torch.cat([(own - row.log_probs[: len(own)])[row.mask[: len(own)].bool()] for own, row in pairs])
        # Rounding errs both ways alike, so one side stands for both where the other has a cause of its own.
        sizes = 2 * gaps.clamp(min=0) if self._is_renormalised else gaps.abs()
        return sizes.nansum().item() / max(len(gaps), _FEWEST_SAMPLED)  # The other guards deal with a model's NaN.

    def _judge(self, gap: float, kind: str, prompt: Prompt) -> None:
        if gap <= self._limit:
            logger.info(
                "orarl: on a prompt with %s, the sampler's log-probs differ from the actor's by %.2g.", kind, gap
            )
            return
        causes = "it runs other weights than the actor's, such as quantised ones or ones without the adapter"
        if kind != "text":
            causes = f"it gives the media other pixels or positions than the actor does, or {causes}"
        raise OraRLError(
            f"The sampler disagrees with the actor on [{prompt.oracle.sample}], a prompt with {kind}: a token's "
            f"log-probs differ by {gap:.2g} in the mean, and rounding explains less than {self._limit:g}. So {causes}. "
            f"This step has not trained. If the difference is meant, raise {PREFIX}.guards.sampler_gap_limit."
        )
