"""What the workers add for models that read images or video."""

import logging
from typing import Any

from tensordict import TensorDict
from verl.utils.tensordict_utils import nested_tensor_from_tensor_list

from orarl.errors import OraRLError

logger = logging.getLogger(__name__)


def freeze_vision_tower(model: Any) -> None:
    """Stop the gradients of the image encoder and of any adapter in it."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    if getattr(base.config, "vision_config", None) is None:
        logger.info("orarl: freeze_vision_tower has nothing to freeze, because the model reads only text.")
        return
    tower = base.get_encoder(modality="image")
    if tower is base or tower is base.base_model:  # transformers returns these when it knows of no tower.
        raise OraRLError(
            f"Cannot find the vision tower of {type(base).__name__}. "
            "Set actor_rollout_ref.actor.freeze_vision_tower=false to train the whole model."
        )
    tower.requires_grad_(False)
    logger.info("orarl: froze the vision tower, %d parameters.", sum(weight.numel() for weight in tower.parameters()))


def repair_position_ids(data: TensorDict) -> TensorDict:
    """Make position ids of shape (rows, axes, tokens) ragged in their tokens.

    Where all rows are equally long, torch makes them ragged in the axes, and verl then fails or cuts them short. That
    is rare with whole groups, but a rank's share of the kept rows may be a single row, or one and its padding.
    """
    ids = data["position_ids"]
    if ids.is_nested and ids.dim() == 3 and ids.offsets()[-1] != data["input_ids"].offsets()[-1]:
        rows = ids.values().split(ids.offsets().diff().tolist())
        data["position_ids"] = nested_tensor_from_tensor_list(list(rows), ragged_idx=2)
    return data
