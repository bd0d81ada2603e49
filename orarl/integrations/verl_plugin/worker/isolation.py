"""Keeps verl's patches to the model that they are for.

verl adapts a model by replacing methods of its classes. A worker holds an actor, a reference and a teacher, which may
share classes but not settings, so each would change how the others compute.
"""

import importlib
from collections.abc import Iterator
from types import MethodType
from typing import Any

from torch import nn
from verl.models.transformers.monkey_patch import apply_monkey_patch

from orarl.integrations.verl_plugin.worker.repairs import repair

# verl imports and patches both members of a pair, whichever it is given.
_RELATIVES = (("qwen2_vl", "qwen2_5_vl"), ("qwen3_vl", "qwen3_vl_moe"), ("qwen3_5", "qwen3_5_moe"))


def patch_one_model(model: Any, **options: Any) -> None:
    """`apply_monkey_patch`, after which this model's modules have the new methods, and their classes the old."""
    for name in (name for pair in _RELATIVES if model.config.model_type in pair for name in pair):
        importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    before = {cls: dict(vars(cls)) for cls in _subclasses(nn.Module)}
    apply_monkey_patch(model, **options)
    repair(model)

    changes = [
        (cls, name, value)
        for cls, members in before.items()
        for name, value in vars(cls).items()
        if members.get(name) is not value
    ]
    for module in model.modules():
        for _, name, method in changes:
            is_its_own = getattr(type(module), name, None) is method and name not in vars(module)
            if is_its_own and callable(method):
                setattr(module, name, MethodType(method, module))
    for cls, name, _ in changes:
        setattr(cls, name, before[cls][name]) if name in before[cls] else delattr(cls, name)


def _subclasses(cls: type[nn.Module]) -> Iterator[type[nn.Module]]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
