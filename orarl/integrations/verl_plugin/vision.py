"""`actor.freeze_vision_tower`, a setting that none of verl's engines reads."""

import logging
from typing import Any

from orarl.errors import OraRLError

logger = logging.getLogger(__name__)


def freeze_vision_tower(model: Any) -> Any:
    """Stop the gradients of the image encoder, with any adapter in it, and return the model."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    if getattr(base.config, "vision_config", None) is None:
        logger.info("orarl: freeze_vision_tower has nothing to freeze, because the model reads only text.")
        return model
    tower = base.get_encoder(modality="image")
    if tower is base or tower is base.base_model:  # what transformers answers when it knows of none
        raise OraRLError(
            f"Cannot find the vision tower of {type(base).__name__}. "
            "Set actor_rollout_ref.actor.freeze_vision_tower=false to train the whole model."
        )
    tower.requires_grad_(False)
    logger.info("orarl: froze the vision tower, %d parameters.", sum(weight.numel() for weight in tower.parameters()))
    return model
