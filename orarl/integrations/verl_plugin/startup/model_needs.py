"""Turns off the settings under which verl's FSDP engine would silently give this model a wrong gradient."""

from typing import Any

from omegaconf import DictConfig

from orarl.errors import OraRLError
from orarl.integrations.verl_plugin import switch
from orarl.integrations.verl_plugin.startup.lora import adapts_last_layer
from orarl.models.passes.architectures import QWEN3_5, find_logit_changes, is_recurrent

_RECURRENT_WITH_BORDERS = QWEN3_5  # verl tells their recurrent layers where each packed row ends.


def adjust_for_model(config: DictConfig, architecture: Any) -> list[str]:
    """Change the config before any worker copies it, and describe each change. `architecture` is transformers'."""
    roles = config.actor_rollout_ref
    kind = architecture.model_type
    reasons = {}
    if roles.actor.strategy not in switch.FSDP_ENGINES:
        return []
    if adapts_last_layer(roles.model):
        reasons["use_fused_kernels"] = "they would leave out the adapter on the last layer"
    if find_logit_changes(architecture) != (1, None):
        reasons["use_fused_kernels"] = f"they would leave out the scale or the cap on the logits of {kind} models"
    if is_recurrent(architecture):
        _refuse_split_sequences(config, kind)
        if kind not in _RECURRENT_WITH_BORDERS:
            reasons["use_remove_padding"] = f"the recurrent layers of {kind} models would carry one row into the next"
    changed = [name for name in reasons if roles.model[name]]
    roles.model.update(dict.fromkeys(changed, False))
    return [f"actor_rollout_ref.model.{name}=False, because {reasons[name]}." for name in changed]


def _refuse_split_sequences(config: DictConfig, kind: str) -> None:
    if kind in _RECURRENT_WITH_BORDERS and config.trainer.device != "cpu":
        return
    where = " on a CPU" if kind in _RECURRENT_WITH_BORDERS else ""
    for role in ("actor", "ref"):
        for key, ranks in switch.sequence_ranks(config.actor_rollout_ref[role]).items():
            if ranks > 1:
                raise OraRLError(
                    f"The recurrent layers of {kind} models cannot hand their state from rank to rank{where}. "
                    f"Set actor_rollout_ref.{role}.{key}=1."
                )
