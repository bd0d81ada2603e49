"""The teacher in EasyR1's worker: a second frozen model, which is built and run as EasyR1's reference is."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FullyShardedDataParallel
from verl.utils.ulysses import gather_outputs_and_unpad
from verl.workers.actor.dp_actor import DataParallelPPOActor

from orarl.integrations.easyr1 import patches
from orarl.integrations.easyr1.rows import ROW, pad_rows, reshard, response_mask, response_places, split, token_budget
from orarl.models.passes.packing import TokenRow
from orarl.teachers.scoring import Reading, Teacher, TeacherSpec
from orarl.training.runner import even_out


class FsdpTeacher(Teacher):
    def __init__(self, config: Any, module: Any, spec: TeacherSpec, group: Any) -> None:
        """`config` is the section `worker`. The teacher takes the packing and the micro-batches of its reference."""
        super().__init__(module.config, spec.tokens, spec.translator, spec.temperature)
        self._module: Any = module.eval()
        self._policy: Any = DataParallelPPOActor(config.ref, module)
        self._group = group
        self._rollout_config = config.rollout
        patches.READ_LOGITS.set(self._policy, log_probs_from_logits=lambda logits, labels: torch.zeros_like(labels))

    def free(self) -> None:
        self._module = self._policy = None

    def _gather_last_layer(self, columns: list[int]) -> list[Tensor]:
        precision, layer = self._module.mixed_precision.param_dtype, self._module.get_output_embeddings()
        with FullyShardedDataParallel.summon_full_params(self._module, recurse=False, writeback=False):
            return [part[columns].to(precision) for part in (layer.weight, layer.bias) if part is not None]

    @torch.no_grad()
    def _run(self, rows: Sequence[TokenRow], spare: Sequence[TokenRow], reading: Reading) -> None:
        config = self._policy.config
        size = config.micro_batch_size_per_device_for_experience
        even = even_out(rows, spare, size, self._group, torch.cuda.current_device())
        budget = token_budget(config, size, self._rollout_config)
        logits: list[Tensor] = []
        with (
            patches.MODEL_HOOKS.before_forward(self._module.get_output_embeddings(), reading.keep_states),
            patches.MODEL_HOOKS.after_forward(self._module, lambda _, __, output: logits.append(output.logits)),
        ):
            for inputs in split(pad_rows(even.rows, self._config), even.micro_batch_size, budget):
                self._policy._forward_micro_batch(inputs, temperature=1.0)
                hidden = reading.take_states(logits.pop())
                if config.padding_free and config.ulysses_size > 1:  # each GPU holds a slice of the packed rows
                    hidden = gather_outputs_and_unpad(hidden, gather_dim=1)
                hidden = hidden.flatten(end_dim=-2)[response_places(inputs, config.padding_free)]
                reading.read_responses(inputs[ROW].tolist(), hidden.split(response_mask(inputs).sum(1).tolist()))
        reshard(self._module)
