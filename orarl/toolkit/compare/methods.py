"""Lists the methods that can be compared, as overrides that follow the user's own."""

from typing import NamedTuple

_OURS = "++algorithm.orarl"
LOSS = "actor_rollout_ref.actor.policy_loss.loss_mode"
_ORARL = "algorithm.adv_estimator=orarl"
_NAIVE = (_ORARL, f"{_OURS}.advantages=grpo", f"{_OURS}.prune=false", f"{_OURS}.correct=false")

# GRPO gets the fast paths too, so that a difference in time is due to the method. Its gradient stays stock.
_GRPO = ("algorithm.adv_estimator=grpo", f"{_OURS}.speed={{}}")


class Method(NamedTuple):
    title: str
    overrides: tuple[str, ...] = ()
    preset: str | None = None  # This preset's settings are added to the overrides.
    first_stage: str | None = None  # This other method's rate is that of the first steps, which are SFT.


METHODS = {
    "grpo": Method("GRPO", _GRPO),
    "naive": Method("Oracle as a plain row", _NAIVE),
    "sft": Method("SFT", preset="sft"),
    "orarl": Method("OraRL", (_ORARL,)),
    "unpruned": Method("OraRL unpruned", (_ORARL, f"{_OURS}.prune=false")),
    "boosted": Method("OraRL boosted", (_ORARL, f"{_OURS}.oracle_boost=1.0")),
    "sft_grpo": Method("SFT then GRPO", _GRPO, first_stage="sft"),
    "auto": Method("OraRL auto", preset="auto"),
    "opd": Method("OPD", (*_GRPO, f"{LOSS}=opd")),
    "grpo+opd": Method("GRPO plus OPD", (*_GRPO, f"{_OURS}.opd.weight=1.0")),
    "opd_grpo": Method("OPD then GRPO", (*_GRPO, f"{_OURS}.opd.first=true")),
}
