"""Loss functions that need more of the logits than verl's log-probs, on the fast path and on the plain one."""

import abc
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.utils import tensordict_utils

from orarl.integrations.verl_plugin.worker.token_rows import response_places, response_tokens
from orarl.losses.softmax import token_log_probs
from orarl.models.passes.response_head import Reader

Outputs = dict[str, Tensor]
HANDS_OVER = "distillation_use_topk"


def hand_over_logits(data: TensorDict) -> None:
    """Have the engine give this batch's logits to its `LogitsLoss`.

    The plain path then leaves the log-probs to it too: its own may overwrite the logits with their gradient.
    """
    tensordict_utils.assign_non_tensor(data, **{HANDS_OVER: True}, distillation_only=True)


class LogitsLoss(abc.ABC):
    @abc.abstractmethod
    def reader(self, data: TensorDict) -> Reader:
        """For one micro-batch. What it reads joins the model's outputs."""

    @abc.abstractmethod
    def loss(self, model_output: Outputs, data: TensorDict) -> tuple[Tensor, dict[str, Any]]: ...

    def __call__(
        self, *, data: TensorDict, model_output: Any = None, dp_group: Any = None, student_logits: Tensor | None = None
    ) -> Any:
        """The plain path calls this first with all its logits, (1, positions, vocabulary)."""
        if student_logits is None:
            return self.loss(model_output, data)
        places = torch.cat(response_places(data))
        logits = student_logits[0, places]
        log_probs, _ = token_log_probs(logits[None], response_tokens(data)[None])
        values = self.reader(data)(logits, slice(None)) | {"log_probs": log_probs[0]}
        return {name: column[None] for name, column in spread_over_rows(values, data).items()}


def spread_over_rows(values: Outputs, data: TensorDict) -> Outputs:
    """From a value for each response token to one for each position, as verl has them. The others are 0."""
    places, length = torch.cat(response_places(data)), len(data["input_ids"].values())
    return {name: column.new_zeros(length).index_copy(0, places, column) for name, column in values.items()}
