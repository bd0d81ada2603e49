"""The inputs of verl's FSDP engine: micro-batches of whole groups, in which each prompt is computed once."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import Tensor
from verl.utils import tensordict_utils
from verl.utils.device import get_device_id
from verl.utils.model import extract_multi_modal_inputs
from verl.workers.engine.fsdp import transformer_impl

from orarl.integrations.verl_plugin.worker import patches
from orarl.integrations.verl_plugin.worker.token_rows import read_rows, response_places
from orarl.models.passes.attention import BranchingAttention
from orarl.models.passes.footprint import estimate_footprint
from orarl.models.passes.micro_batches import MicroBatcher, tokens_of_micro_batch
from orarl.models.passes.packing import pack

ONE_ROW_AT_A_TIME = "orarl_one_row_at_a_time"  # an option of a batch
_PLACES = "orarl_places"


def find_places(micro_batch: TensorDict, output_args: dict[str, Any]) -> Tensor:
    """The positions that predict the responses, in the model's rows laid end to end, shared or not."""
    if _PLACES in output_args:
        return output_args[_PLACES]
    places, bounds = response_places(micro_batch), micro_batch["input_ids"].offsets()
    if not micro_batch["use_remove_padding"]:
        width = bounds.diff().max()
        places = [own - bounds[row] + row * width for row, own in enumerate(places)]
    return torch.cat(places)


class SharedPrompts:
    """Make this before the engine builds its model."""

    is_on = True  # change it only between passes

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self.computed_tokens = 0  # in the latest batch on this rank
        self._build, engine._build_module = engine._build_module, self._build_module
        self._run, engine.forward_backward_batch = engine.forward_backward_batch, self._run_batch
        self._inputs, engine.prepare_model_inputs = engine.prepare_model_inputs, self._prepare_inputs
        # With this, verl would replace Qwen2-VL's attention by one that cannot be switched. transformers' own also
        # keeps packed rows apart, and verl's is needed only for sequence parallelism.
        engine.use_remove_padding = False

    def _build_module(self) -> Any:
        model = self._build()
        self._attention = BranchingAttention(model)
        return model

    def _run_batch(self, data: TensorDict, loss_function: Callable[..., Any], forward_only: bool = False) -> Any:
        self._attention.switch(self.is_on)
        if not self.is_on:
            return self._run(data, loss_function, forward_only=forward_only)
        rows, model, get = read_rows(data), self._engine.model_config, tensordict_utils.get
        footprint = estimate_footprint(
            model.hf_config,
            trains=not forward_only,
            is_checkpointed=model.enable_gradient_checkpointing,
            has_logits=not model.use_fused_kernels,
        )
        if data["use_dynamic_bsz"]:
            batcher = MicroBatcher(rows, data["max_token_len_per_gpu"], footprint)
        else:
            batcher = MicroBatcher(rows, tokens_of_micro_batch(rows, data["micro_batch_size_per_gpu"]), footprint)
        count = torch.tensor(len(rows) if get(data, ONE_ROW_AT_A_TIME) else len(batcher.batches)).to(get_device_id())
        dist.all_reduce(count, dist.ReduceOp.MAX, self._engine.get_data_parallel_group())
        batches = batcher.spread(int(count))
        self.computed_tokens = sum(map(batcher.tokens, batches))

        data = data.clone(recurse=False)
        tensordict_utils.assign_non_tensor(data, use_dynamic_bsz=True)  # so that verl puts the outputs back in order

        def prepare(data: TensorDict, **_: Any) -> tuple[list[TensorDict], list[list[int]]]:
            return [tensordict_utils.index_select_tensor_dict(data, numbers) for numbers in batches], batches

        with patches.WHOLE_GROUPS.during(transformer_impl, prepare_micro_batches=prepare):
            return self._run(data, loss_function, forward_only=forward_only)

    def _prepare_inputs(self, micro_batch: TensorDict) -> tuple[dict[str, Any], dict[str, Any]]:
        if not self.is_on:
            return self._inputs(micro_batch=micro_batch)
        packed = pack(read_rows(micro_batch))
        self._attention.branches = packed.branches
        inputs = {"input_ids": packed.input_ids, "attention_mask": None, "position_ids": packed.position_ids}
        return inputs | extract_multi_modal_inputs(packed.media), {_PLACES: packed.places}
