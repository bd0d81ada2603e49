"""verl's own loss over the micro-batches of one update, and its metrics.

verl averages a metric such as `ppo_kl` over micro-batches, whatever they hold, so a micro-batch of padding would count
as a 0. Here each micro-batch weighs as much as its tokens.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.utils.metric import AggregationType, Metric

from orarl.integrations.verl_plugin.worker.own_log_probs import OwnLogProbs
from orarl.integrations.verl_plugin.worker.token_rows import copy_columns
from orarl.integrations.verl_plugin.worker.verl_distillation import VerlDistillation
from orarl.losses.reductions import distributed_masked_mean, distributed_mean_max_min_std, gather_objects
from orarl.training.rows import Row, join_responses
from orarl.training.runner import Runner, Values

_TERMS_READ = ("response_mask", "old_log_probs", "rollout_is_weights")


class _MicroBatch(NamedTuple):
    tokens: int
    metrics: dict[str, Any]


class UpdateLoss:
    def __init__(
        self,
        stock: Callable[..., Any],
        actor: Any,
        runner: Runner,
        *,
        task_weight: float,
        own: OwnLogProbs | None,
        reduces_metrics: bool,
        distillation: VerlDistillation | None = None,
    ) -> None:
        """`stock` is verl's loss function, and `actor` its config. `own` stands in for an old pass that was skipped."""
        self._stock, self._actor, self._runner = stock, actor, runner
        self._task_weight, self._own, self._reduces_metrics = task_weight, own, reduces_metrics
        self._micro_batches: list[_MicroBatch] = []
        self.distillation = distillation

    def __call__(
        self, model_output: dict[str, Tensor], data: TensorDict, rows: Sequence[Row]
    ) -> tuple[Values, dict[str, Any]]:
        """Return the values that our terms read, `policy` among them, and any metrics that the engine must gather."""
        if self._own is not None:
            data = self._own.fill(model_output, data, rows)
        values = {name: join_responses(data[name].unbind(), rows) for name in _TERMS_READ if name in data}
        values["policy"], metrics = self._compute(model_output, data, rows)
        if self._reduces_metrics:
            self._micro_batches.append(_MicroBatch(int(values["response_mask"].sum()), metrics))
            return values, {}
        return values, metrics

    def reduce_metrics(self) -> dict[str, float]:
        """Return the update's metrics over all ranks. All ranks call this."""
        group, device = self._runner.group, self._runner.device
        local = {name: _kind(name, value) for batch in self._micro_batches for name, value in batch.metrics.items()}
        everyone = gather_objects(local, group)  # a rank with only padding knows no name

        reduced = {}
        for name, kind in sorted({name: kind for kinds in everyone for name, kind in kinds.items()}.items()):
            pairs = [(_number(b.metrics[name]), b.tokens) for b in self._micro_batches if name in b.metrics]
            values, tokens = torch.tensor(pairs, dtype=torch.float64, device=device).reshape(-1, 2).unbind(1)
            if kind is AggregationType.MEAN:
                reduced[name] = distributed_masked_mean(values, tokens, group=group).item()
            elif kind is AggregationType.SUM:  # verl scales each loss so that the ranks' sums average to the update's
                reduced[name] = distributed_mean_max_min_std(values.sum(), group=group)[0].item()
            else:
                _, highest, lowest, _ = distributed_mean_max_min_std(values, group=group)
                reduced[name] = _number(highest if kind is AggregationType.MAX else lowest)
        return reduced

    def _compute(
        self, model_output: dict[str, Tensor], data: TensorDict, rows: Sequence[Row]
    ) -> tuple[Tensor, dict[str, Any]]:
        if not data["loss_mask"].sum():  # all padding, which some of verl's losses refuse
            return (0 * model_output["log_probs"].values()).sum(), {}  # in this order, for a contiguous gradient
        # PPO's loss is proportional to the advantages, and verl adds its entropy and KL terms in the same function.
        scale = self._task_weight
        if self._actor.policy_loss.loss_mode == "geo_mean":  # it averages over the micro-batch's rows, not the update's
            scale *= len(data) * data["dp_size"] / data["global_batch_size"]
        if scale != 1:
            data = copy_columns(data).set("advantages", data["advantages"] * scale)
        if self.distillation is not None:
            return self.distillation(model_output, data, rows)
        return self._stock(model_output=model_output, data=data, dp_group=self._runner.group)


def _kind(name: str, value: Any) -> AggregationType:
    if isinstance(value, Metric) and value.aggregation is not AggregationType.MEAN:
        return value.aggregation
    words = name.replace("/", "_").split("_")
    if "max" in words:
        return AggregationType.MAX
    return AggregationType.MIN if "min" in words else AggregationType.MEAN


def _number(value: Any) -> float:
    return float(value.aggregate() if isinstance(value, Metric) else value)
