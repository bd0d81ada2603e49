"""Proves on a run's first groups that the fast paths agree with the plain one, and the sampler with the actor."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from orarl.config import PREFIX, SpeedSettings
from orarl.errors import OraRLError
from orarl.models.passes.packing import TokenRow
from orarl.training.rows import Prompt, RowKind, ScoredRows

logger = logging.getLogger(__name__)

ROWS, _RESPONSE_TOKENS = 3, 256  # at most this many are compared
# In bfloat16, rounding moves SmolLM2-135M's log-probs by 0.04 to 0.08, and a wrong mask by 0.2 to 2.6.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}
_FEWEST_TOKENS = 8  # a shorter response counts as this long, or one token's rounding could pass for a fault
_FEWEST_SAMPLED = 16  # Fewer count as this many, or a few tokens' rounding could pass for a fault.

Pass = Callable[[SpeedSettings], Sequence[Tensor]]  # returns each response's log-probs with these paths on


@dataclass(frozen=True)
class Verdict:
    model: str  # "actor" or "teacher", for the log
    tried: SpeedSettings
    error: float  # with all of the tried paths on
    tolerance: float
    faults: dict[str, float] = field(default_factory=dict)  # each path that is turned off, and its error

    @property
    def speed(self) -> SpeedSettings:
        return replace(self.tried, **dict.fromkeys(self.faults, False))

    def log(self) -> None:
        if not self.faults:
            message = "orarl: the self-check passed for the %s: with %s its log-probs differ by %.2g, within %g."
            logger.info(message, self.model, ", ".join(self.tried.paths), self.error, self.tolerance)
        for path, error in self.faults.items():
            logger.warning(
                "orarl: the self-check turned %s off for the %s on all ranks: with it the log-probs differ from the "
                "plain path's by %.2g, and this precision allows %g. The run goes on without it, more slowly.",
                *(path, self.model, error, self.tolerance),
            )


def choose_rows(group: Sequence[TokenRow]) -> list[TokenRow]:
    """Choose a few distinct responses to one prompt. A lone response is joined by its reverse, to share its prompt."""
    shortened = [_shorten(row) for row in sorted(group, key=lambda row: -len(row.response))]
    rows = list({tuple(row.response.tolist()): row for row in shortened}.values())[:ROWS]
    if len(rows) > 1 or rows[0].is_alone:
        return rows
    return [rows[0], replace(rows[0], response=rows[0].response.flip(0))]


def check_paths(model: str, run: Pass, speed: SpeedSettings, precision: torch.dtype, device: torch.device) -> Verdict:
    """Compare all fast paths together with the plain path, which takes two passes.

    If they disagree, the paths are added one at a time, and each stays on only if the log-probs still agree.
    Every rank gets the same rows, so all make the same collective calls, and they share one verdict.
    """
    tolerance = _TOLERANCES[precision]
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        plain = run(speed.only())

        def measure(*paths: str) -> float:
            try:
                return _distance(run(speed.only(*paths)), plain, device)
            except Exception as error:  # FSDP is then in the middle of a pass, so the run cannot go on
                switches = " ".join(f"++{PREFIX}.speed.{path}=false" for path in paths)
                raise OraRLError(
                    f"The {model} runs on the plain path, but the fast paths fail with {error!r}. "
                    f"Turn them off with: {switches}"
                ) from error

        verdict = Verdict(model, speed, measure(*speed.paths), tolerance)
        if verdict.error <= tolerance:
            return verdict
        sound: list[str] = []
        for path in speed.paths:
            if (error := measure(*sound, path)) > tolerance:
                verdict.faults[path] = error
            else:
                sound.append(path)
    return verdict


def _distance(fast: Sequence[Tensor], plain: Sequence[Tensor], device: torch.device) -> float:
    """Return the mean absolute difference of a response's log-probs, at its largest over responses and ranks."""
    means = []
    for ours, theirs in zip(fast, plain, strict=True):
        gaps = (ours.float() - theirs.float()).abs().nan_to_num(torch.inf)
        is_same = ours.float().isclose(theirs.float(), 0, 0, equal_nan=True)  # the guards deal with a model's NaN
        means.append(gaps.masked_fill(is_same, 0).sum() / max(len(gaps), _FEWEST_TOKENS))
    largest = torch.stack(means).max().to(device)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    return largest.item()


def _shorten(row: TokenRow) -> TokenRow:
    if row.is_alone:  # Its media need all their placeholders.
        return row
    positions = None if row.positions is None else row.positions[..., : len(row.prompt) + _RESPONSE_TOKENS]
    return replace(row, response=row.response[:_RESPONSE_TOKENS], positions=positions)


class Sampled(NamedTuple):
    tokens: TokenRow
    log_probs: Tensor  # the sampler's
    mask: Tensor  # true on the sampler's tokens, and false on those of tools


class SamplerCheck:
    """Compares the sampler's log-probs with the actor's, on the first group of each kind of prompt, before it trains.

    The two hold the same weights, so they differ by rounding alone unless one of them reads another prompt or model.
    """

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
        actor = self._run_actor([_shorten(row.tokens) for row in rollouts])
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
