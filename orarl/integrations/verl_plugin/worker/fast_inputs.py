"""The inputs of verl's FSDP engine: micro-batches of whole groups, in which each prompt is computed once."""

import functools
import logging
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
from orarl.integrations.verl_plugin.worker.token_rows import copy_columns, read_rows, response_places
from orarl.models.passes.attention import BranchingAttention
from orarl.models.passes.footprint import estimate_footprint
from orarl.models.passes.micro_batches import MicroBatcher, describe_cut_groups, tokens_of_micro_batch
from orarl.models.passes.packing import TokenRow, mark_if_alone, pack

logger = logging.getLogger(__name__)

ONE_ROW_AT_A_TIME = "orarl_one_row_at_a_time"  # A batch with this option gets a micro-batch for each row.
_PLACES = "orarl_places"


def find_places(micro_batch: TensorDict, output_args: dict[str, Any]) -> Tensor:
    """Return the positions that predict the responses, counted through the model's input rows laid end to end."""
    if _PLACES in output_args:
        return output_args[_PLACES]
    places = response_places(micro_batch)
    if not micro_batch["use_remove_padding"]:
        bounds = micro_batch["input_ids"].offsets()
        width = bounds.diff().max()
        places = [own - bounds[row] + row * width for row, own in enumerate(places)]
    return torch.cat(places)


class SharedPrompts:
    """Make this before the engine builds its model."""

    is_on = True  # Change this only between passes.

    def __init__(self, engine: Any, role: str = "rollout", is_teacher: bool = False) -> None:
        """`role` is the section of verl's config that sizes this model's log-prob passes."""
        self._engine, self._role, self._is_teacher = engine, role, is_teacher
        self._warned: set[str] = set()  # the settings that a warning has named
        self.computed_tokens = 0  # in the latest batch on this rank
        patches.SHARED_PROMPTS.wrap(
            engine, _build_module=self._build, forward_backward_batch=self._run, prepare_model_inputs=self._inputs
        )
        # With this flag, verl would give Qwen2-VL an attention that cannot be switched. transformers' own attention
        # also keeps packed rows apart, and verl's is needed only for sequence parallelism.
        patches.SHARED_PROMPTS.set(engine, use_remove_padding=False)

    def _build(self, stock: Callable[..., Any]) -> Any:
        model = stock()
        self._attention = BranchingAttention(model)
        return model

    def _run(self, stock: Callable[..., Any], data: TensorDict, loss_function: Any, forward_only: bool = False) -> Any:
        self._attention.switch(self.is_on)
        if not self.is_on:
            return stock(data, loss_function, forward_only=forward_only)
        batches = self._plan_micro_batches(data, trains=not forward_only)

        def prepare(data: TensorDict, **_: Any) -> tuple[list[TensorDict], list[list[int]]]:
            return [tensordict_utils.index_select_tensor_dict(data, rows) for rows in batches], batches

        data = copy_columns(data)
        tensordict_utils.assign_non_tensor(data, use_dynamic_bsz=True)  # verl then puts the outputs back in order.
        with patches.WHOLE_GROUPS.during(transformer_impl, prepare_micro_batches=prepare):
            return stock(data, loss_function, forward_only=forward_only)

    def _plan_micro_batches(self, data: TensorDict, trains: bool) -> list[list[int]]:
        """Return the row numbers of each micro-batch. Every rank gets the same number of micro-batches."""
        rows = self._read_rows(data)
        model = self._engine.model_config
        options = {"is_checkpointed": model.enable_gradient_checkpointing, "has_logits": not model.use_fused_kernels}
        footprint = estimate_footprint(model.hf_config, trains=trains, **options)
        # A teacher may be larger than the model that trains, and an offloaded update keeps less than its estimate.
        may_borrow = not (trains or self._is_teacher or model.enable_activation_offload)
        update = estimate_footprint(model.hf_config, trains=True, **options) if may_borrow else None
        if data["use_dynamic_bsz"]:
            budget = data["max_token_len_per_gpu"]
        else:
            budget = tokens_of_micro_batch(rows, data["micro_batch_size_per_gpu"])
        batcher = MicroBatcher(rows, budget, footprint, update)
        if batcher.loses_the_gain and not tensordict_utils.get(data, ONE_ROW_AT_A_TIME):
            self._warn_of_cut_groups(batcher, rows, data["use_dynamic_bsz"], trains)
        needed = len(rows) if tensordict_utils.get(data, ONE_ROW_AT_A_TIME) else len(batcher.batches)
        count = torch.tensor(needed).to(get_device_id())
        dist.all_reduce(count, dist.ReduceOp.MAX, self._engine.get_data_parallel_group())
        batches = batcher.spread(int(count))
        self.computed_tokens = sum(map(batcher.tokens, batches))
        return batches

    def _warn_of_cut_groups(self, batcher: MicroBatcher, rows: list[TokenRow], is_dynamic: bool, trains: bool) -> None:
        role = "actor.ppo" if trains else f"{self._role}.log_prob"
        key = f"actor_rollout_ref.{role}_{'max_token_len' if is_dynamic else 'micro_batch_size'}_per_gpu"
        if key not in self._warned:
            self._warned.add(key)
            budget_of = None if is_dynamic else functools.partial(tokens_of_micro_batch, rows)
            logger.warning("orarl: %s", describe_cut_groups(batcher, key, budget_of))

    def _read_rows(self, data: TensorDict) -> list[TokenRow]:
        return [mark_if_alone(row, self._engine.model_config.hf_config) for row in read_rows(data)]

    def _inputs(self, stock: Callable[..., Any], micro_batch: TensorDict) -> tuple[dict[str, Any], dict[str, Any]]:
        if not self.is_on:
            return stock(micro_batch=micro_batch)
        packed = pack(self._read_rows(micro_batch))
        self._attention.branches = packed.branches
        inputs = {"input_ids": packed.input_ids, "attention_mask": None, "position_ids": packed.position_ids}
        return inputs | extract_multi_modal_inputs(packed.media), {_PLACES: packed.places}
