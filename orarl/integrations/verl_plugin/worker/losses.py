"""The loss functions that verl's engines call: verl's own over one update, its own distillation, and ours."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import Tensor
from verl.trainer.distillation.losses import compute_topk_loss, distillation_loss
from verl.utils import tensordict_utils
from verl.utils.metric import AggregationType, Metric
from verl.workers.utils.losses import ppo_loss

from orarl.integrations.verl_plugin.worker.own_log_probs import OwnLogProbs
from orarl.integrations.verl_plugin.worker.token_rows import ROW, copy_columns, response_places, response_tokens
from orarl.losses.reductions import distributed_masked_mean, distributed_mean_max_min_std, gather_objects
from orarl.losses.softmax import token_log_probs
from orarl.models.passes.response_head import Reader
from orarl.training.rows import Row, RowKind, join_responses
from orarl.training.runner import Loss, Runner, Values

Outputs = dict[str, Tensor]
HANDS_OVER = "distillation_use_topk"
_TEACHER_COLUMNS = ("teacher_logprobs", "teacher_ids")  # (rows, positions, k), for the token after each position
_TERMS_READ = ("response_mask", "old_log_probs", "rollout_is_weights")


class VerlDistillation:
    """verl's own distillation (`distillation.enabled`), on the tokens that the student sampled.

    verl adds its distillation loss over the same tokens as PPO's. Here PPO's loss also covers the oracles, and the
    distillation loss is a mean over the other rows alone. Without oracles the two ways are the same.
    """

    def __init__(self, actor: Any, config: Any, rows: Sequence[Row], runner: Runner) -> None:
        """Begin an update on these rows. `actor` and `config` are verl's dataclasses. All ranks call this."""
        self._actor, self._config, self._group = actor, config, runner.group
        self.reads_logits = bool(config.distillation_loss.loss_settings.use_topk)
        tokens = [int(row.sampled.sum()) for row in rows]
        counts = torch.tensor([sum(tokens), sum(map(bool, tokens))], device=runner.device)
        dist.all_reduce(counts, group=runner.group)
        self._sizes = dict(zip(("batch_num_tokens", "global_batch_size"), counts.tolist(), strict=True))

    def __call__(
        self, model_output: dict[str, Tensor], data: TensorDict, rows: Sequence[Row]
    ) -> tuple[Tensor, dict[str, Any]]:
        """Return a micro-batch's loss and metrics, as verl's `distillation_ppo_loss` would."""
        settings = self._config.distillation_loss
        loss, metrics = ppo_loss(self._actor, model_output, data, self._group)
        if not settings.use_task_rewards:
            loss = 0 * loss

        mask = data.select("response_mask").to_padded_tensor()["response_mask"]
        is_sampled = torch.tensor([row.kind is RowKind.SAMPLED for row in rows], device=mask.device)
        sampled = copy_columns(data).set("response_mask", mask * is_sampled[:, None])
        if not sampled["response_mask"].any():  # verl's metrics refuse that.
            return loss, metrics
        if "rollout_is_weights" in data:
            sampled.update(data.select("rollout_is_weights").to_padded_tensor())
        tensordict_utils.assign_non_tensor(sampled, **self._sizes)
        term, of_term = distillation_loss(self._actor, self._config, model_output, sampled)
        metrics |= of_term | {"distillation/loss": Metric(AggregationType.SUM, term)}
        return loss + term * (settings.distillation_loss_coef if settings.use_task_rewards else 1), metrics

    def read_all_logits(self, data: TensorDict, logits: Tensor, data_format: str) -> dict[str, Tensor]:
        """Compare the student with the teacher's top k at every position, as on verl's plain path."""
        return dict(compute_topk_loss(self._actor, self._config, data, logits, data_format))

    def reader(self, data: TensorDict) -> Reader:
        """Return the function that does the same for some of a micro-batch's response tokens."""
        places = torch.cat(response_places(data))
        teacher = {name: data[name].values()[places] for name in _TEACHER_COLUMNS}

        def read(logits: Tensor, part: slice) -> dict[str, Tensor]:
            row = {name: torch.nested.as_nested_tensor([v[part]], layout=torch.jagged) for name, v in teacher.items()}
            return {name: values[0] for name, values in self.read_all_logits(row, logits[None], "thd").items()}

        return read


class UpdateLoss:
    """verl's own loss over the micro-batches of one update, and its metrics.

    verl averages a metric such as `ppo_kl` over micro-batches, whatever they hold, so a micro-batch of padding would
    count as a 0. Here each micro-batch weighs as much as its tokens.
    """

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
        self._micro_batches: list[tuple[int, dict[str, Any]]] = []  # the tokens and the metrics of each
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
            self._micro_batches.append((int(values["response_mask"].sum()), metrics))
            return values, {}
        return values, metrics

    def reduce_metrics(self) -> dict[str, float]:
        """Return the update's metrics over all ranks. All ranks call this."""
        group, device = self._runner.group, self._runner.device
        local = {name: _kind(name, value) for _, metrics in self._micro_batches for name, value in metrics.items()}
        everyone = gather_objects(local, group)  # a rank with only padding knows no name

        reduced = {}
        for name, kind in sorted({name: kind for kinds in everyone for name, kind in kinds.items()}.items()):
            pairs = [(_number(metrics[name]), count) for count, metrics in self._micro_batches if name in metrics]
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


class LogitsLoss:
    def __init__(self, loss: Loss, data: TensorDict, rows: Sequence[Row], policy: UpdateLoss | None) -> None:
        """The column `ROW` of `data` numbers the `rows`. `policy` is verl's own loss, in the batch of an update."""
        self._loss, self._rows, self._policy = loss, rows, policy
        distillation = None if policy is None else policy.distillation
        self._top_k = distillation if distillation is not None and distillation.reads_logits else None
        if loss.reads_logits or self._top_k is not None:
            # For our terms the plain path leaves the log-probs to us too. Its own may overwrite the logits.
            tensordict_utils.assign_non_tensor(data, **{HANDS_OVER: True}, distillation_only=loss.reads_logits)

    def reader(self, data: TensorDict) -> Reader:
        """Return the reader of one micro-batch's logits. What it reads joins the model's outputs."""
        readers = [self._loss.reader(self._rows_of(data))] if self._loss.reads_logits else []
        readers += [] if self._top_k is None else [self._top_k.reader(data)]
        return lambda logits, part: {name: values for read in readers for name, values in read(logits, part).items()}

    def __call__(
        self,
        *,
        data: TensorDict,
        model_output: Any = None,
        dp_group: Any = None,
        student_logits: Tensor | None = None,
        data_format: str = "thd",
    ) -> Any:
        """Return a micro-batch's loss and metrics. Before that, the plain path calls this with all of its logits."""
        if student_logits is not None and self._top_k is not None and not self._loss.reads_logits:
            return self._top_k.read_all_logits(data, student_logits, data_format)  # They may be one rank's slice.
        rows, places = self._rows_of(data), torch.cat(response_places(data))
        if student_logits is not None:
            logits = student_logits[0, places]
            log_probs, _ = token_log_probs(logits[None], response_tokens(data)[None])
            values = self.reader(data)(logits, slice(None)) | {"log_probs": log_probs[0]}
            return {name: column[None] for name, column in spread_over_rows(values, data).items()}
        values, metrics = ({}, {}) if self._policy is None else self._policy(model_output, data, rows)
        values |= {name: column.values()[places] for name, column in model_output.items()}
        return self._loss(rows, values), metrics

    def _rows_of(self, data: TensorDict) -> list[Row]:
        return [self._rows[number] for number in data[ROW].tolist()]


def spread_over_rows(values: Outputs, data: TensorDict) -> Outputs:
    """Turn a value for each response token into one for each position, as verl has them. The others are 0."""
    places, length = torch.cat(response_places(data)), len(data["input_ids"].values())
    return {name: column.new_zeros(length).index_copy(0, places, column) for name, column in values.items()}
