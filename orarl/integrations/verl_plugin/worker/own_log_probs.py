"""What the old log-prob pass would give, taken from an update whose weights have not moved yet."""

from typing import Any

import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from verl import DataProto
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_add_to_batch
from verl.utils import tensordict_utils
from verl.workers.utils.padding import no_padding_2_padding

from orarl.integrations.verl_plugin.worker.instructions import SkippedPass
from orarl.integrations.verl_plugin.worker.logits_loss import Outputs
from orarl.integrations.verl_plugin.worker.plain_entropy import DESCRIBES_ENTROPY
from orarl.integrations.verl_plugin.worker.sampler_metrics import describe_sampler
from orarl.integrations.verl_plugin.worker.token_rows import ROW, response_lengths
from orarl.losses.reductions import gather_objects

_SAMPLER = "rollout_log_probs"


class OwnLogProbs:
    def __init__(self, skipped: SkippedPass, data: TensorDict) -> None:
        """`data` is the update's batch, which then asks for the entropy."""
        self._correction, self._bypasses = skipped.rollout_correction, skipped.bypasses
        self._loss_has_entropy = bool(tensordict_utils.get(data, "calculate_entropy"))
        self._rollouts: dict[int, Outputs] = {}
        if not self._bypasses:
            tensordict_utils.assign_non_tensor(data, **{DESCRIBES_ENTROPY: True})

    def fill(self, model_output: Outputs, data: TensorDict, is_oracle: Tensor) -> TensorDict:
        """The micro-batch with its old log-probs and its rollout correction. Pops an entropy that no loss wants."""
        own = no_padding_2_padding(model_output["log_probs"], data).detach().float()
        columns = data.select("response_mask", _SAMPLER, strict=False).to_padded_tensor()
        data = data.clone(recurse=False)
        if self._bypasses:
            return data.set("old_log_probs", own.where(is_oracle[:, None], columns[_SAMPLER]))

        entropy = model_output["entropy"] if self._loss_has_entropy else model_output.pop("entropy")
        columns.update({"old_log_probs": own, "entropy": no_padding_2_padding(entropy, data).detach().float()})
        is_rollout, lengths = ~is_oracle & columns["response_mask"].bool().any(1), response_lengths(data).tolist()
        on_host = columns.cpu()
        for place, number in zip(is_rollout.nonzero()[:, 0].tolist(), data[ROW][is_rollout].tolist(), strict=True):
            self._rollouts[number] = {name: column[place, : lengths[place]].clone() for name, column in on_host.items()}

        corrects = self._correction and (self._correction.get("rollout_is") or self._correction.get("rollout_rs"))
        if corrects and _SAMPLER in columns and is_rollout.any():
            corrected, _ = compute_rollout_correction_and_add_to_batch(DataProto(columns[is_rollout]), self._correction)
            mask = columns["response_mask"]
            for name, whole in {"response_mask": mask, "rollout_is_weights": mask.float()}.items():  # an oracle's stay
                if name in corrected.batch:
                    data[name] = whole.index_put((is_rollout,), corrected.batch[name].to(whole))
        return data.set("old_log_probs", own)

    def describe(self, actor: Any, group: Any) -> dict[str, float]:
        """verl's metrics of the old pass, over the rollouts of all ranks. All call this; the first gets them."""
        rows = [row for share in gather_objects(list(self._rollouts.values()), group) for row in share]
        if not rows or dist.get_rank(group):
            return {}
        columns = {name: pad_sequence([row[name] for row in rows], batch_first=True) for name in rows[0]}
        batch = TensorDict(columns | {"responses": torch.zeros_like(columns["response_mask"])}, len(rows))
        metrics = describe_sampler(batch, actor)
        if self._correction is not None and _SAMPLER in columns:
            metrics |= compute_rollout_correction_and_add_to_batch(DataProto(batch), self._correction)[1]
        return metrics
