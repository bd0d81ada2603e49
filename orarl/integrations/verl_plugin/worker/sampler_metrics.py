"""verl's entropy and sampler-against-actor metrics. They must not count oracles, which no sampler produced."""

from typing import Any

from tensordict import TensorDict
from verl import DataProto
from verl.trainer.ppo.core_algos import agg_loss
from verl.utils.debug.metrics import calculate_debug_metrics

SAMPLER_METRICS = ("actor/entropy", "training/rollout_", "rollout_corr/")  # Their names begin with these.


def describe_sampler(rollouts: TensorDict, actor: Any) -> dict[str, float]:
    """Return these metrics for a padded batch of rollouts. `actor` is verl's config of the actor."""
    mask = rollouts["response_mask"]
    entropy = agg_loss(rollouts["entropy"], mask, actor.loss_agg_mode, loss_scale_factor=actor.loss_scale_factor)
    differences = calculate_debug_metrics(DataProto(rollouts)) if "rollout_log_probs" in rollouts else {}
    return {"actor/entropy": entropy.item(), **differences}
