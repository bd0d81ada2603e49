"""Stands in for the old pass. Before a step's only update the weights have not moved, so its own log-probs serve."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from verl import DataProto
from verl.trainer.ppo.core_algos import agg_loss
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_add_to_batch
from verl.utils import tensordict_utils
from verl.utils.debug.metrics import calculate_debug_metrics
from verl.workers.utils.padding import no_padding_2_padding

from orarl.integrations.verl_plugin.worker.batch_keys import SkippedPass
from orarl.integrations.verl_plugin.worker.plain_entropy import DESCRIBES_ENTROPY
from orarl.integrations.verl_plugin.worker.token_rows import copy_columns
from orarl.losses.reductions import gather_objects
from orarl.training.rows import Row, RowKind

_SAMPLER = "rollout_log_probs"


class OwnLogProbs:
    def __init__(self, skipped: SkippedPass, data: TensorDict) -> None:
        """`data` is the update's batch. It is made to ask for the entropy, which the old pass would have logged."""
        self._correction = skipped.rollout_correction
        self._bypasses = bool((self._correction or {}).get("bypass_mode"))
        self._loss_has_entropy = bool(tensordict_utils.get(data, "calculate_entropy"))
        self._rollouts: dict[Row, dict[str, np.ndarray]] = {}  # Arrays are far quicker to pickle than tensors.
        if not self._bypasses:
            tensordict_utils.assign_non_tensor(data, **{DESCRIBES_ENTROPY: True})

    def fill(self, model_output: dict[str, Tensor], data: TensorDict, rows: Sequence[Row]) -> TensorDict:
        """Return the micro-batch with its old log-probs and its rollout correction.

        An entropy that only the metrics need is taken out of `model_output`, so that verl's loss does not log it.
        """
        own = no_padding_2_padding(model_output["log_probs"], data).detach().float()
        columns = data.select("response_mask", _SAMPLER, strict=False).to_padded_tensor()
        data = copy_columns(data)
        is_sampled = torch.tensor([row.kind is RowKind.SAMPLED for row in rows], device=own.device)
        if self._bypasses:  # the sampler's log-probs serve as the old ones, but an oracle has none
            return data.set("old_log_probs", columns[_SAMPLER].where(is_sampled[:, None], own))

        entropy = model_output["entropy"] if self._loss_has_entropy else model_output.pop("entropy")
        columns.update({"old_log_probs": own, "entropy": no_padding_2_padding(entropy, data).detach().float()})
        is_rollout, on_cpu = is_sampled & columns["response_mask"].bool().any(1), columns.cpu()
        for place in is_rollout.nonzero()[:, 0].tolist():
            row = rows[place]
            self._rollouts[row] = {name: column[place, : row.length].numpy().copy() for name, column in on_cpu.items()}

        corrects = self._correction and (self._correction.get("rollout_is") or self._correction.get("rollout_rs"))
        if corrects and _SAMPLER in columns and is_rollout.any():
            corrected, _ = compute_rollout_correction_and_add_to_batch(DataProto(columns[is_rollout]), self._correction)
            mask = columns["response_mask"]
            for name, whole in {"response_mask": mask, "rollout_is_weights": mask.float()}.items():
                if name in corrected.batch:  # an oracle keeps its whole mask and a weight of 1
                    data[name] = whole.index_put((is_rollout,), corrected.batch[name].to(whole))
        return data.set("old_log_probs", own)

    def describe(self, actor: Any, group: Any) -> dict[str, float]:
        """Return verl's metrics of the old pass, over all ranks' rollouts. All ranks call this; the first gets them."""
        rows = [row for share in gather_objects(list(self._rollouts.values()), group) for row in share]
        if not rows or dist.get_rank(group):
            return {}
        columns = {
            name: pad_sequence([torch.from_numpy(row[name]) for row in rows], batch_first=True) for name in rows[0]
        }
        batch = TensorDict(columns | {"responses": torch.zeros_like(columns["response_mask"])}, len(rows))
        metrics = describe_sampler(batch, actor)
        if self._correction is not None and _SAMPLER in columns:
            metrics |= compute_rollout_correction_and_add_to_batch(DataProto(batch), self._correction)[1]
        return metrics


def describe_sampler(rollouts: TensorDict, actor: Any) -> dict[str, float]:
    """Return verl's entropy and sampler-against-actor metrics. `actor` is verl's config of the actor.

    The padded batch must hold no oracle, because no sampler produced one.
    """
    mask = rollouts["response_mask"]
    entropy = agg_loss(rollouts["entropy"], mask, actor.loss_agg_mode, loss_scale_factor=actor.loss_scale_factor)
    differences = calculate_debug_metrics(DataProto(rollouts)) if "rollout_log_probs" in rollouts else {}
    return {"actor/entropy": entropy.item(), **differences}
