"""verl's loss over the micro-batches of one update.

verl averages a metric such as `ppo_kl` over micro-batches, whatever they hold, so one of padding would count as a 0.
Here each weighs as much as its tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.utils.metric import AggregationType, Metric

from orarl.losses.reductions import distributed_masked_mean, distributed_mean_max_min_std, gather_objects


@dataclass(frozen=True)
class _MicroBatch:
    tokens: int
    metrics: dict[str, Any]


class UpdateLoss:
    def __init__(self, stock: Callable[..., Any], loss_mode: str, reduces_metrics: bool) -> None:
        self._stock, self._loss_mode, self._reduces_metrics = stock, loss_mode, reduces_metrics
        self._micro_batches: list[_MicroBatch] = []

    def begin_update(self) -> None:
        self._micro_batches.clear()

    def __call__(self, model_output: dict[str, Tensor], data: TensorDict, dp_group: Any = None) -> tuple[Tensor, dict]:
        if not data["loss_mask"].sum():  # all padding, which some of verl's losses refuse
            return (0 * model_output["log_probs"].values()).sum(), {}  # in this order, for a contiguous gradient
        if self._loss_mode == "geo_mean":  # it takes the mean of the micro-batch's rows, not of the update's
            share = len(data) * data["dp_size"] / data["global_batch_size"]
            data = data.clone(recurse=False).set("advantages", data["advantages"] * share)
        loss, metrics = self._stock(model_output=model_output, data=data, dp_group=dp_group)
        if not self._reduces_metrics:
            return loss, metrics
        self._micro_batches.append(_MicroBatch(int(data["response_mask"].sum()), metrics))
        return loss, {}

    def reduce_metrics(self, group: Any, device: str) -> dict[str, float]:
        """The update's metrics over all ranks of `group`, each of which must call this."""
        local = {name: _kind(name, value) for batch in self._micro_batches for name, value in batch.metrics.items()}
        everyone = gather_objects(local, group)  # a rank with only padding knows no name

        reduced = {}
        for name, kind in sorted({name: kind for kinds in everyone for name, kind in kinds.items()}.items()):
            pairs = [(_number(b.metrics[name]), b.tokens) for b in self._micro_batches if name in b.metrics]
            values, tokens = torch.tensor(pairs, dtype=torch.float64, device=device).reshape(-1, 2).unbind(1)
            if kind is AggregationType.MEAN:
                reduced[name] = distributed_masked_mean(values, tokens, group=group).item()
            else:
                # verl scales each micro-batch's loss so that the ranks' sums average to the update's.
                is_sum = kind is AggregationType.SUM
                mean, highest, lowest, _ = distributed_mean_max_min_std(values.sum() if is_sum else values, group=group)
                value = mean if is_sum else highest if kind is AggregationType.MAX else lowest
                reduced[name] = _number(value)
        return reduced


def _kind(name: str, value: Any) -> AggregationType:
    if isinstance(value, Metric) and value.aggregation is not AggregationType.MEAN:
        return value.aggregation
    words = name.replace("/", "_").split("_")
    return AggregationType.MAX if "max" in words else AggregationType.MIN if "min" in words else AggregationType.MEAN


def _number(value: Any) -> float:
    return float(value.aggregate() if isinstance(value, Metric) else value)
