"""EasyR1's own `update_policy`, which has no hook for a loss. Ours acts on each micro-batch's log-probs instead."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from verl.protocol import DataProto
from verl.workers.actor.dp_actor import DataParallelPPOActor

from orarl.integrations.easyr1.update import COLUMNS, IS_ORACLE, OPD_SHARE, ORDER, TEACHER_LOG_PROBS, UpdateOrder
from orarl.losses.opd import ClippedRatio, opd_token_losses

# EasyR1 lists its other metrics by micro-batch. Of the KL loss it keeps only the last micro-batch's.
_KL_LOSS, _NOT_LISTED = "actor/kl_loss", ("actor/grad_norm", "actor/kl_loss", "actor/kl_coef")


class _KeepingOurColumns(DataProto):
    def select(self, batch_keys: list[str], *args: Any, **kwargs: Any) -> DataProto:
        return super().select([*batch_keys, *COLUMNS], *args, **kwargs)


class Actor(DataParallelPPOActor):
    _order: UpdateOrder | None = None  # during an update

    def update_policy(self, data: DataProto) -> dict[str, Any]:
        self._order = data.meta_info[ORDER]
        self._has_tokens: list[bool] = []  # of each micro-batch
        self._opd: dict[str, list[float]] = defaultdict(list)
        try:
            metrics = super().update_policy(_KeepingOurColumns(data.batch, data.non_tensor_batch, data.meta_info))
        finally:
            self._order = None
        for name, values in metrics.items():
            if name not in _NOT_LISTED:  # one of padding alone would count as a 0
                metrics[name] = [value for value, counts in zip(values, self._has_tokens, strict=True) if counts]
        if _KL_LOSS in metrics and not self._has_tokens[-1]:
            metrics[_KL_LOSS] = []
        return {**metrics, **self._opd}

    def _forward_micro_batch(self, micro_batch: dict[str, Tensor], temperature: float) -> Tensor:
        log_probs: Tensor = super()._forward_micro_batch(micro_batch, temperature)
        if self._order is None:
            return log_probs
        if self._order.skipped_old_pass:
            micro_batch["old_log_probs"].copy_(log_probs.detach())  # in place: the caller has already taken it
        is_real = micro_batch["response_mask"].any(1)
        self._has_tokens.append(bool(is_real.any()))
        # The mean over a micro-batch's rows counts its padding.
        scale = len(is_real) / is_real.sum().clamp(min=1) if self.config.loss_avg_mode == "seq" else 1
        added = self._opd_gradient(log_probs, micro_batch, self._order) if TEACHER_LOG_PROBS in micro_batch else 0
        log_probs.register_hook(lambda gradient: gradient * scale + added)
        return log_probs

    def _opd_gradient(self, log_probs: Tensor, rows: dict[str, Tensor], order: UpdateOrder) -> Tensor:
        valid, student = rows["response_mask"].bool() & ~rows[IS_ORACLE][:, None], log_probs.detach().requires_grad_()
        if not valid.any():
            return torch.zeros_like(student)
        config, ratio = self.config, None
        if order.has_several_updates:
            bounds = 1 - config.clip_ratio_low, 1 + config.clip_ratio_high, config.clip_ratio_dual
            ratio = ClippedRatio(rows["old_log_probs"][valid], *bounds)
        losses, stats = opd_token_losses(student[valid], rows[TEACHER_LOG_PROBS][valid], order.advantage_clip, ratio)
        for name, value in {**stats, "loss": losses.mean().item(), "tokens": len(losses)}.items():
            self._opd[f"opd/{name}"].append(value)
        return torch.autograd.grad((losses * rows[OPD_SHARE][:, None].expand_as(valid)[valid]).sum(), student)[0]
