"""How far a step's updates move the actor: the exact KL(before ‖ after) on a bounded sample of its own responses."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.utils.device import get_device_id

from orarl.integrations.verl_plugin.worker.logits_loss import LogitsLoss, Outputs, hand_over_logits
from orarl.integrations.verl_plugin.worker.token_rows import FILLER, ROW, make_batch, response_lengths
from orarl.losses.anchor import token_kl
from orarl.losses.reductions import distributed_masked_mean
from orarl.models.passes.packing import TokenRow
from orarl.models.passes.response_head import Reader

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
        sample = _Sample()
        with self._engine.eval_mode():
            self._engine.forward_backward_batch(self._batch, sample, forward_only=True)
        return {number: torch.cat(parts) for number, parts in sample.logits.items()}


class _Sample(LogitsLoss):
    def __init__(self) -> None:
        self.logits: dict[int, list[Tensor]] = defaultdict(list)  # by row

    def reader(self, data: TensorDict) -> Reader:
        lengths = response_lengths(data).tolist()
        row_of_token = torch.full((sum(lengths),), FILLER)
        for own, number in zip(row_of_token.split(lengths), data[ROW].tolist(), strict=True):
            own[spread(len(own), _POSITIONS_PER_ROW)] = number

        def read(logits: Tensor, part: slice) -> Outputs:
            for number in set(row_of_token[part].tolist()) - {FILLER}:
                self.logits[number].append(logits[row_of_token[part] == number].cpu())
            return {}

        return read

    def loss(self, model_output: Outputs, data: TensorDict) -> tuple[Tensor, dict[str, Any]]:
        return torch.zeros(()), {}
