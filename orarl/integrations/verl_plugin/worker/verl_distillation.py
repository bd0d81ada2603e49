"""verl's own distillation (`distillation.enabled`), on the tokens that the student sampled.

verl adds its distillation loss over the same tokens as PPO's. Here PPO's loss also covers the oracles, and the
distillation loss is a mean over the other rows alone. Without oracles the two ways are the same.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import Tensor
from verl.trainer.distillation.losses import compute_topk_loss, distillation_loss
from verl.utils import tensordict_utils
from verl.utils.metric import AggregationType, Metric
from verl.workers.utils.losses import ppo_loss

from orarl.integrations.verl_plugin.worker.token_rows import copy_columns, response_places
from orarl.models.passes.response_head import Reader
from orarl.training.rows import Row, RowKind
from orarl.training.runner import Runner

_TEACHER_COLUMNS = ("teacher_logprobs", "teacher_ids")  # (rows, positions, k), for the token after each position


class VerlDistillation:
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
