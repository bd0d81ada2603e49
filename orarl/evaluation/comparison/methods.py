"""The methods that can be compared, as overrides that follow the user's own."""

from typing import NamedTuple

_OURS, _ORARL = "++algorithm.orarl", "algorithm.adv_estimator=orarl"


class Method(NamedTuple):
    title: str
    preset: str | None  # the one that sets the same
    overrides: tuple[str, ...]


METHODS = {
    # With the fast paths, so that a gap in time is the method's. The gradient is stock GRPO's.
    "grpo": Method("GRPO", "fast", ("algorithm.adv_estimator=grpo", f"{_OURS}.speed={{}}")),
    "naive": Method(
        "Oracle as a plain row",
        "naive",
        (_ORARL, f"{_OURS}.advantages=grpo", f"{_OURS}.prune=false", f"{_OURS}.correct=false"),
    ),
    "sft": Method(
        "SFT",
        "sft",
        (
            *(_ORARL, f"{_OURS}.advantages=sft", "actor_rollout_ref.actor.policy_loss.loss_mode=gpg"),
            *("actor_rollout_ref.rollout.n=1", "actor_rollout_ref.rollout.temperature=1.0"),
        ),
    ),
    "orarl": Method("OraRL", None, (_ORARL,)),
    "unpruned": Method("OraRL unpruned", "no_pruning", (_ORARL, f"{_OURS}.prune=false")),
    "boosted": Method("OraRL boosted", "sparse", (_ORARL, f"{_OURS}.oracle_boost=1.0")),
}
