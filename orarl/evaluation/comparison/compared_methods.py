"""Lists the methods that can be compared, as overrides that follow the user's own."""

from typing import NamedTuple

_OURS = "++algorithm.orarl"
_ORARL = "algorithm.adv_estimator=orarl"
_NAIVE = (_ORARL, f"{_OURS}.advantages=grpo", f"{_OURS}.prune=false", f"{_OURS}.correct=false")
_SFT_LOSS = (_ORARL, f"{_OURS}.advantages=sft", "actor_rollout_ref.actor.policy_loss.loss_mode=gpg")
_SFT_SAMPLING = ("actor_rollout_ref.rollout.n=1", "actor_rollout_ref.rollout.temperature=1.0")

# GRPO gets the fast paths too, so that a difference in time is due to the method. Its gradient stays stock.
_GRPO = ("algorithm.adv_estimator=grpo", f"{_OURS}.speed={{}}")


class Method(NamedTuple):
    title: str
    overrides: tuple[str, ...] = ()
    preset: str | None = None  # This preset's settings are added to the overrides.
    first_stage: str | None = None  # This other method trains the model for the first steps.


METHODS = {
    "grpo": Method("GRPO", _GRPO),
    "naive": Method("Oracle as a plain row", _NAIVE),
    "sft": Method("SFT", _SFT_LOSS + _SFT_SAMPLING),
    "orarl": Method("OraRL", (_ORARL,)),
    "unpruned": Method("OraRL unpruned", (_ORARL, f"{_OURS}.prune=false")),
    "boosted": Method("OraRL boosted", (_ORARL, f"{_OURS}.oracle_boost=1.0")),
    "sft_grpo": Method("SFT then GRPO", _GRPO, first_stage="sft"),
    "auto": Method("OraRL auto", preset="auto"),
}
