"""How far a step's updates move the actor: the exact KL(before ‖ after) on a bounded sample of its own responses."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.utils.device import get_device_id

from orarl.integrations.verl_plugin.token_rows import (
    FILLER,
    ROW,
    TokenRow,
    hand_over_logits,
    make_batch,
    response_places,
)
from orarl.losses.anchor import token_kl
from orarl.losses.reductions import distributed_masked_mean

_POSITIONS_PER_ROW = 64


def spread(count: int, limit: int) -> list[int]:
    """At most `limit` numbers below `count`, evenly spaced."""
    return [number * count // min(count, limit) for number in range(min(count, limit))]


class Drift:
    """All ranks must make one before the updates, with or without rows, and `measure` after them."""

    def __init__(self, engine: Any, rows: Sequence[TokenRow], temperature: float, spare: Sequence[TokenRow]) -> None:
        self._engine = engine
        self._batch = make_batch(rows, engine, trains=False, temperature=temperature, spare=spare)
        hand_over_logits(self._batch)
        self._before = self._read_logits()

    def measure(self) -> float:
        parts = [torch.zeros(0, device=get_device_id())]
        for number, logits in self._read_logits().items():
            before, after = self._before[number].to(get_device_id()), logits.to(get_device_id())
            parts.append(token_kl(after, torch.arange(len(after), device=after.device), before.__getitem__))
        kl = torch.cat(parts)
        return distributed_masked_mean(kl, torch.ones_like(kl), group=self._engine.get_data_parallel_group()).item()

    def _read_logits(self) -> dict[int, Tensor]:
        logits = {}

        def keep(*, data: TensorDict, student_logits: Tensor | None = None, **_: Any) -> Any:
            if student_logits is None:
                return torch.zeros(()), {}
            for number, places in zip(data[ROW].tolist(), response_places(data), strict=True):
                if number != FILLER:
                    logits[number] = student_logits[0, places[spread(len(places), _POSITIONS_PER_ROW)]].cpu()
            return {}

        with self._engine.eval_mode():
            self._engine.forward_backward_batch(self._batch, keep, forward_only=True)
        return logits
