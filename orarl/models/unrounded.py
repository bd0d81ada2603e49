"""Keeps verl from rounding weights to bfloat16 where it passes them on, which it does whatever the settings say."""

from collections.abc import Callable
from typing import Any

import torch


class Unrounded(torch.overrides.TorchFunctionMode):
    """Within this context, `tensor.bfloat16()` and `tensor.to(torch.bfloat16)` return the tensor as it is."""

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_cast = function is torch.Tensor.to and len(args) == 2 and args[1] is torch.bfloat16
        return args[0] if is_cast or function is torch.Tensor.bfloat16 else function(*args, **(kwargs or {}))
