"""Applies verl's adaptations to one model alone, and mends them for transformers 5 and for models that read media."""

import importlib
import logging
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

from tensordict import TensorDict
from torch import Tensor, nn
from verl.models.transformers.monkey_patch import apply_monkey_patch
from verl.utils.tensordict_utils import nested_tensor_from_tensor_list

from orarl.errors import OraRLError
from orarl.integrations.verl_plugin.worker import patches
from orarl.models.passes.architectures import QWEN2_VL, QWEN3_5, QWEN_VISION_FAMILIES

logger = logging.getLogger(__name__)


def patch_one_model(model: Any, **options: Any) -> None:
    """Call verl's `apply_monkey_patch`, move the new methods to this model's modules, and restore their classes.

    verl adapts a model by replacing methods of its classes. A worker holds an actor, a reference and a teacher, which
    may share classes but not settings, so each would change how the others compute.
    """
    for family in QWEN_VISION_FAMILIES:
        if model.config.model_type in family:  # verl imports and patches the whole family, whichever type it is given.
            for name in family:
                importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    before = {cls: dict(vars(cls)) for cls in _subclasses(nn.Module)}
    apply_monkey_patch(model, **options)
    _repair(model)

    for cls, members in before.items():
        changes = {name: value for name, value in vars(cls).items() if members.get(name) is not value}
        for name, value in changes.items():
            for module in model.modules():
                if getattr(type(module), name, None) is value and name not in vars(module) and callable(value):
                    setattr(module, name, MethodType(value, module))
            if name in members:
                setattr(cls, name, members[name])
            else:
                delattr(cls, name)


def _subclasses(cls: type[nn.Module]) -> Iterator[type[nn.Module]]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _repair(model: Any) -> None:
    if model.config.model_type in QWEN2_VL:
        patches.TOWER_RETURNS_TENSOR.after_forward(
            model.model.visual, lambda _, __, output: getattr(output, "pooler_output", output)
        )
    if model.config.model_type in QWEN3_5:
        for module in model.modules():
            rule: Any = getattr(module, "chunk_gated_delta_rule", None)
            if rule is not None and rule.__module__.startswith("transformers."):
                patches.RECURRENCE_BY_ROW.set(module, chunk_gated_delta_rule=_for_one_row(rule))


def _for_one_row(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Return the recurrence under a signature that takes no borders of packed rows, so without `**kwargs`."""

    def run(
        *states: Tensor,
        g: Tensor,
        beta: Tensor,
        initial_state: Tensor | None,
        output_final_state: bool,
        use_qk_l2norm_in_kernel: bool,
    ) -> Any:
        options = {"output_final_state": output_final_state, "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel}
        return rule(*states, g=g, beta=beta, initial_state=initial_state, **options)

    return run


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
