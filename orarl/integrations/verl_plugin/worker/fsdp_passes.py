"""One model's passes on verl's FSDP engine. Each member of the engine has one wrapper, and they run in this order:

    _build, _shard    once, for the model
    _run_batch        cuts a batch into micro-batches, of whole groups if they share their prompts
    _run_step         for each of those: _make_inputs, _ask_for_responses, the model, _read_outputs and the loss

What one of these hands to the next is an argument or a result. Only two requests wait in the model itself, because the
backward pass reads them again: the branches of its attention, and the positions that its last layer is asked for.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from verl.utils import activation_offload, fsdp_utils, tensordict_utils, torch_functional
from verl.utils.model import extract_multi_modal_inputs
from verl.workers.engine.fsdp import transformer_impl

from orarl.config import SpeedSettings
from orarl.integrations.verl_plugin.worker import patches
from orarl.integrations.verl_plugin.worker.losses import HANDS_OVER, Outputs, spread_over_rows
from orarl.integrations.verl_plugin.worker.repairs import freeze_vision_tower, patch_one_model
from orarl.integrations.verl_plugin.worker.token_rows import (
    DESCRIBES_ENTROPY,
    ONE_ROW_AT_A_TIME,
    copy_columns,
    find_device,
    make_trial_batch,
    read_rows,
    read_temperature,
    response_places,
    response_tokens,
)
from orarl.losses.softmax import token_entropy, token_log_probs
from orarl.models.passes.micro_batches import estimate_footprint, tokens_of_micro_batch
from orarl.models.passes.packing import TokenRow, mark_if_alone
from orarl.models.passes.response_head import Reader, ResponseHead
from orarl.models.passes.sharing import Limit, SharedPrompts, pass_videos_as_images

Stock = Callable[..., Any]


class Layout(NamedTuple):
    """What `_make_inputs` tells `_read_outputs`."""

    places: Tensor  # the positions that predict the responses, through the model's input rows laid end to end
    of_verl: dict[str, Any]  # what verl's own inputs tell its outputs
    hook: Any = None  # the handle of a hook that picks those positions for verl's fused kernels


class FsdpPasses:
    trains_too = True  # whether a model of this size also trains on this device

    def __init__(self, engine: Any, speed: SpeedSettings, actor: Any = None) -> None:
        """Make this before the engine builds its model. `actor` is verl's config of the actor, if this is that."""
        self._engine, self._actor = engine, actor
        self.speed = speed  # It may be replaced between passes, by one with fewer paths.
        self._shared: SharedPrompts | None = None
        self._head: ResponseHead | None = None
        self._offloaders: list[Any] = []  # verl's handlers of activation offload
        wrappers: dict[str, Stock] = {
            "_build_module": self._build,
            "_build_fsdp_module": self._shard,
            "forward_step": self._run_step,
        }
        patches.PASSES.wrap(engine, **wrappers, forward_backward_batch=self._run_batch)
        patches.ADAPTER_STAYS_TRAINABLE.wrap(engine, disable_adapter=self._disable_adapter)
        if speed.shared_prompt:
            # With this flag, verl would give Qwen2-VL an attention that cannot be switched. transformers' own attention
            # also keeps packed rows apart, and verl's is needed only for sequence parallelism.
            patches.PASSES.set(engine, use_remove_padding=False)

    @property
    def computed_tokens(self) -> int | None:
        """Return how many tokens this rank computed in the latest batch, or None if it shared no prompts."""
        return self._shared.computed_tokens if self._shared is not None and self.speed.shared_prompt else None

    @property
    def reads_responses_only(self) -> bool:
        """Sharing needs that too, because verl cannot read a pack's rows."""
        return self.speed.shared_prompt or self.speed.response_logits

    def try_out(self, speed: SpeedSettings, rows: Sequence[TokenRow], temperature: float = 1.0) -> list[Tensor]:
        """Return each response's log-probs on these paths. With `skip_old_pass`, the model is in training mode."""
        engine, batch = self._engine, make_trial_batch(rows, self._engine, speed.shared_prompt, temperature)
        before, self.speed = self.speed, speed
        with engine.eval_mode():
            buffers = [(buffer, buffer.clone()) for buffer in engine.module.buffers()]  # Training may change them.
            engine.module.train(speed.skip_old_pass)
            output = engine.forward_backward_batch(batch, None, forward_only=True)
            engine.module.eval()
            with torch.no_grad():
                for buffer, value in buffers:
                    buffer.copy_(value)
        self.speed = before
        log_probs = output["model_output"]["log_probs"].values().cpu()
        return [log_probs[places] for places in response_places(batch)]

    def _build(self, stock: Stock) -> Any:
        with patches.ONE_MODEL_AT_A_TIME.during(transformer_impl, apply_monkey_patch=patch_one_model):
            model = stock()
        if self.speed.shared_prompt:
            self._shared = SharedPrompts(model, self._engine.get_data_parallel_group(), find_device())
        return model

    def _shard(self, stock: Stock, model: Any) -> Any:
        is_fused, head = self._engine.model_config.use_fused_kernels, model.get_output_embeddings()
        if self._actor is not None and self._actor.freeze_vision_tower:
            freeze_vision_tower(model)
        if self.reads_responses_only and is_fused:
            self._last_norm = model.get_decoder().norm
        elif self.reads_responses_only:
            self._head = ResponseHead(model)
        select, make_context = fsdp_utils._select_fsdp2_wrap_targets, activation_offload.get_activation_offload_context
        stays_with_the_root = head if is_fused or hasattr(head, "base_layer") else None

        def select_others(*args: Any) -> list[Any]:
            return [module for module in select(*args) if module is not stays_with_the_root]

        def keep_handler(*args: Any, **kwargs: Any) -> Any:
            context, commit = make_context(*args, **kwargs)
            self._offloaders.append(context.offload_handler)
            return context, commit

        with (
            patches.HEAD_WITH_THE_ROOT.during(fsdp_utils, _select_fsdp2_wrap_targets=select_others),
            patches.FIND_OFFLOAD_HANDLER.during(activation_offload, get_activation_offload_context=keep_handler),
        ):
            return stock(model)

    def _run_batch(self, stock: Stock, data: TensorDict, loss_function: Any, forward_only: bool = False) -> Any:
        with contextlib.ExitStack() as stack:
            stack.callback(self._reset_offload)  # What the last micro-batch left would stay in memory.
            if self._head is not None:
                stack.callback(self._head.forget)  # Its reader may hold the teacher's last layer.
            if self._shared is not None:
                self._shared.attention.switch(self.speed.shared_prompt)
            if self._shared is not None and self.speed.shared_prompt:
                batches = self._plan(self._shared, data, trains=not forward_only)

                def cut(data: TensorDict, **_: Any) -> tuple[list[TensorDict], list[list[int]]]:
                    return [tensordict_utils.index_select_tensor_dict(data, rows) for rows in batches], batches

                data = copy_columns(data)
                tensordict_utils.assign_non_tensor(data, use_dynamic_bsz=True)  # verl then restores the rows' order.
                stack.enter_context(patches.WHOLE_GROUPS.during(transformer_impl, prepare_micro_batches=cut))
            return stock(data, loss_function, forward_only=forward_only)

    def _plan(self, shared: SharedPrompts, data: TensorDict, trains: bool) -> list[list[int]]:
        rows, model = self._read_rows(data), self._engine.model_config
        options = {"is_checkpointed": model.enable_gradient_checkpointing, "has_logits": not model.use_fused_kernels}
        footprint = functools.partial(estimate_footprint, model.hf_config, **options)
        # An offloaded update keeps less than its estimate, so a pass may not take as much.
        may_borrow = self.trains_too and not (trains or model.enable_activation_offload)
        role = "ref" if self.trains_too and self._engine.engine_config.forward_only else "rollout"
        name = "max_token_len_per_gpu" if data["use_dynamic_bsz"] else "micro_batch_size_per_gpu"
        as_tokens = None if data["use_dynamic_bsz"] else functools.partial(tokens_of_micro_batch, rows)
        limit = Limit(
            f"actor_rollout_ref.{'actor.ppo' if trains else f'{role}.log_prob'}_{name}", data[name], as_tokens
        )
        update = footprint(trains=True) if may_borrow else None
        one_by_one = bool(tensordict_utils.get(data, ONE_ROW_AT_A_TIME))
        return shared.plan(rows, limit, footprint(trains=trains), update, one_by_one)

    def _run_step(self, stock: Stock, micro_batch: TensorDict, loss_function: Any, forward_only: bool) -> Any:
        self._reset_offload()
        lay_out = functools.partial(self._make_inputs, self._engine.prepare_model_inputs)
        outputs = functools.partial(self._read_outputs, self._engine.prepare_model_outputs)

        def inputs(micro_batch: TensorDict) -> tuple[dict[str, Any], Layout]:
            return self._ask_for_responses(*lay_out(micro_batch), loss_function, micro_batch)

        with patches.PASSES.during(self._engine, prepare_model_inputs=inputs, prepare_model_outputs=outputs):
            return stock(micro_batch, loss_function=loss_function, forward_only=forward_only)

    def _make_inputs(self, stock: Stock, micro_batch: TensorDict) -> tuple[dict[str, Any], Layout]:
        if self._shared is not None and self.speed.shared_prompt:
            inputs, places = self._shared.lay_out(self._read_rows(micro_batch), extract_multi_modal_inputs)
            layout = Layout(places, {})
        else:
            inputs, of_verl = stock(micro_batch=micro_batch)
            layout = Layout(_find_places(micro_batch), of_verl)
        return pass_videos_as_images(inputs, self._engine.model_config.hf_config), layout

    def _ask_for_responses(
        self, inputs: dict[str, Any], layout: Layout, loss: Any, micro_batch: TensorDict
    ) -> tuple[dict[str, Any], Layout]:
        if not self.reads_responses_only:
            return inputs, layout
        tokens, places = response_tokens(micro_batch), layout.places
        if self._head is not None:
            self._head.ask(places, self._make_reader(micro_batch, tokens, loss), self.speed.response_logits)
            return inputs, layout
        hook = patches.RESPONSE_STATES.before_forward(self._last_norm, lambda _, x: x[0].flatten(0, -2)[places][None])
        options = {"temperature": micro_batch["temperature"], "return_dict": True, "shift_labels": tokens[None]}
        return inputs | options, layout._replace(hook=hook)

    def _make_reader(self, data: TensorDict, tokens: Tensor, loss: Any) -> Reader:
        temperature, wants_entropy = read_temperature(data), _wants_entropy(data)
        trains_entropy = self._actor is not None and self._actor.entropy_coeff
        wants_squares = tensordict_utils.get(data, "calculate_sum_pi_squared")
        read_more = loss.reader(data) if tensordict_utils.get(data, HANDS_OVER) else None

        def read(logits: Tensor, part: slice) -> Outputs:
            logits = logits if temperature == 1 else logits / logits.new_tensor(temperature)
            is_only_reader = not (wants_squares or read_more)
            log_probs, entropy = token_log_probs(logits[None], tokens[None, part], overwrites=is_only_reader)
            values = {"log_probs": log_probs[0]}
            if wants_entropy:
                values["entropy"] = entropy[0] if trains_entropy else entropy[0].detach()
            if wants_squares:
                values["sum_pi_squared"] = torch_functional.calculate_sum_pi_squared_from_logits(logits)
            return values | (read_more(logits, part) if read_more else {})

        return read

    def _read_outputs(
        self, stock: Stock, output: Any, output_args: Layout, micro_batch: TensorDict, **others: Any
    ) -> Outputs:
        if not self.reads_responses_only:
            extra = {}
            if _wants_entropy(micro_batch) and not tensordict_utils.get(micro_batch, "calculate_entropy"):
                extra["entropy"] = self._describe_entropy(output, output_args, micro_batch)  # before verl's copies
            return extra | stock(output=output, output_args=output_args.of_verl, micro_batch=micro_batch, **others)
        if self._head is not None:
            values = self._head.answer(output.logits)
        else:
            output_args.hook.remove()
            names = ["log_probs", "entropy"] if _wants_entropy(micro_batch) else ["log_probs"]
            values = {name: getattr(output, name).flatten() for name in names}  # Their shape varies by back end.
        bounds, columns = micro_batch["input_ids"].offsets(), spread_over_rows(values, micro_batch).items()
        return {name: torch.nested.nested_tensor_from_jagged(column, bounds) for name, column in columns}

    @torch.no_grad()
    def _describe_entropy(self, output: Any, layout: Layout, micro_batch: TensorDict) -> Tensor:
        """Return the entropy that a skipped old pass would have logged. verl's would keep copies for a gradient."""
        if micro_batch["use_fused_kernels"]:  # They compute it in any case.
            rows = output.entropy.detach()
        else:
            logits = output.logits
            rows = token_entropy(logits.flatten(end_dim=-2), read_temperature(micro_batch)).view(logits.shape[:-1])
        bounds = micro_batch["input_ids"].offsets()
        if micro_batch["use_remove_padding"]:
            values = self._engine._gather_and_unpad_packed(rows.flatten(), layout.of_verl["pad_size"])
        else:
            values = rows[torch.arange(rows.shape[1], device=rows.device) < bounds.diff()[:, None]]
        return torch.nested.nested_tensor_from_jagged(values, bounds)

    def _read_rows(self, data: TensorDict) -> list[TokenRow]:
        return [mark_if_alone(row, self._engine.model_config.hf_config) for row in read_rows(data)]

    def _reset_offload(self) -> None:
        for handler in self._offloaders:
            handler.groupid_reset()
            patches.RESET_HANDLER.set(handler, offloaded_group_count=0, tensor_tag_to_buf={}, group_offload_mapping={})

    def _disable_adapter(self, stock: Stock) -> Any:
        """Initialise FSDP2 now and no sooner: it also takes up the shards that a sync with the sampler has moved."""
        if isinstance(self._engine.module, FSDPModule):
            self._engine.module._get_fsdp_state()._lazy_init()
        return stock()


def _find_places(micro_batch: TensorDict) -> Tensor:
    places = response_places(micro_batch)
    if not micro_batch["use_remove_padding"]:
        bounds = micro_batch["input_ids"].offsets()
        width = bounds.diff().max()
        places = [own - bounds[row] + row * width for row, own in enumerate(places)]
    return torch.cat(places)


def _wants_entropy(data: TensorDict) -> bool:
    return any(tensordict_utils.get(data, option) for option in ("calculate_entropy", DESCRIBES_ENTROPY))
