"""Stands in for the old pass. Before a step's first update the weights have not moved, so its own log-probs serve.

Only the rows of later updates get a pass of their own, right before the first.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from verl import DataProto
from verl.trainer.ppo.core_algos import agg_loss
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_add_to_batch
from verl.utils import tensordict_utils
from verl.utils.debug.metrics import calculate_debug_metrics
from verl.workers.utils.padding import no_padding_2_padding

from orarl.integrations.verl_plugin.worker.token_rows import (
    DESCRIBES_ENTROPY,
    SkippedPass,
    copy_columns,
    make_batch,
    response_places,
)
from orarl.losses.reductions import gather_objects
from orarl.training.rows import Row, RowKind

_SAMPLER = "rollout_log_probs"


class OwnLogProbs:
    """Serves all updates of one step."""

    def __init__(self, skipped: SkippedPass, engine: Any, rows: Sequence[Row]) -> None:
        self._correction, self._engine = skipped.rollout_correction, engine
        self._bypasses = bool((self._correction or {}).get("bypass_mode"))
        self._step_s_rows: Sequence[Row] = rows  # until the first update begins
        self._old: dict[Row, dict[str, Tensor]] = {}  # each response's log-probs and entropy under the old weights
        self._rollouts: dict[Row, dict[str, np.ndarray]] = {}  # Arrays are far quicker to pickle than tensors.

    def begin_update(self, data: TensorDict, rows: Sequence[Row]) -> None:
        """All ranks call this. The first update is made to ask for the entropy, which an old pass would log."""
        self._loss_has_entropy = bool(tensordict_utils.get(data, "calculate_entropy"))
        if self._step_s_rows and not self._bypasses:
            tensordict_utils.assign_non_tensor(data, **{DESCRIBES_ENTROPY: True})
        if len(self._step_s_rows) > len(rows):
            first, unneeded = set(rows), (RowKind.PADDING, RowKind.SAMPLED) if self._bypasses else (RowKind.PADDING,)
            later = [row for row in self._step_s_rows if row not in first and row.kind not in unneeded]
            self._run_old_pass(later, rows[0], data["temperature"])
        self._step_s_rows = ()

    def _run_old_pass(self, rows: Sequence[Row], spare: Row, temperature: float) -> None:
        engine, tokens = self._engine, [row.tokens for row in rows]
        batch = make_batch(tokens, engine, trains=False, temperature=temperature, spare=[spare.tokens])
        tensordict_utils.assign_non_tensor(batch, **{DESCRIBES_ENTROPY: True})
        with engine.eval_mode(disable_auto_offload=True):
            output = engine.forward_backward_batch(batch, None, forward_only=True)["model_output"]
        columns = {name: output[name].values().float() for name in ("log_probs", "entropy")}
        for row, places in zip(rows, response_places(batch), strict=False):  # Padding follows the rows.
            self._old[row] = {name: column[places] for name, column in columns.items()}

    def _recall(self, name: str, model_output: dict[str, Tensor], data: TensorDict, rows: Sequence[Row]) -> Tensor:
        """Return the rows' padded values under the old weights. A row that has none yet is in the first update."""
        if name in model_output:
            own = no_padding_2_padding(model_output[name], data).detach().float()
            for row, values in zip(rows, own, strict=True):
                self._old.setdefault(row, {}).setdefault(name, values[: row.length])
        old = torch.zeros_like(no_padding_2_padding(model_output["log_probs"].detach(), data), dtype=torch.float32)
        for row, values in zip(rows, old, strict=True):
            values[: row.length] = self._old.get(row, {}).get(name, 0)  # Padding has no entropy.
        return old

    def fill(self, model_output: dict[str, Tensor], data: TensorDict, rows: Sequence[Row]) -> TensorDict:
        """Return the micro-batch with its old log-probs and its rollout correction.

        An entropy that only the metrics need is taken out of `model_output`, so that verl's loss does not log it.
        """
        own = self._recall("log_probs", model_output, data, rows)
        columns = data.select("response_mask", _SAMPLER, strict=False).to_padded_tensor()
        data = copy_columns(data)
        is_sampled = torch.tensor([row.kind is RowKind.SAMPLED for row in rows], device=own.device)
        if self._bypasses:  # the sampler's log-probs serve as the old ones, but an oracle has none
            return data.set("old_log_probs", columns[_SAMPLER].where(is_sampled[:, None], own))

        columns.update({"old_log_probs": own, "entropy": self._recall("entropy", model_output, data, rows)})
        if not self._loss_has_entropy:
            model_output.pop("entropy", None)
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
        """Return verl's metrics of the old pass, over all ranks' rollouts. All ranks call this."""
        rows = [row for share in gather_objects(list(self._rollouts.values()), group) for row in share]
        if not rows:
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
