"""Presents one of our losses as the loss function that verl's engines call, on the fast path and on the plain one."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.utils import tensordict_utils

from orarl.integrations.verl_plugin.worker.token_rows import ROW, response_places, response_tokens
from orarl.integrations.verl_plugin.worker.update_loss import UpdateLoss
from orarl.losses.softmax import token_log_probs
from orarl.models.passes.response_head import Reader
from orarl.training.rows import Row
from orarl.training.runner import Loss

Outputs = dict[str, Tensor]
HANDS_OVER = "distillation_use_topk"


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
