"""The passes of one model on verl's FSDP engine: its fast paths, for any rows and in any order of passes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from verl.utils import fsdp_utils
from verl.workers.engine.fsdp import transformer_impl

from orarl.config import SpeedSettings
from orarl.integrations.verl_plugin.worker import patches
from orarl.integrations.verl_plugin.worker.activation_offload import reset_offload_between_passes
from orarl.integrations.verl_plugin.worker.fast_inputs import SharedPrompts
from orarl.integrations.verl_plugin.worker.fast_outputs import ResponseOutputs
from orarl.integrations.verl_plugin.worker.isolation import patch_one_model
from orarl.integrations.verl_plugin.worker.plain_entropy import add_plain_entropy
from orarl.integrations.verl_plugin.worker.token_rows import make_trial_batch, response_places
from orarl.integrations.verl_plugin.worker.vision import call_tower_once
from orarl.models.passes.packing import TokenRow


class FsdpPasses:
    """Make this before the engine builds its model. Each part wraps the parts that were added before it."""

    def __init__(self, engine: Any, speed: SpeedSettings, trains_entropy: bool) -> None:
        self._engine = engine
        patches.WHILE_BUILDING.wrap(engine, _build_module=self._build)
        patches.WHILE_SHARDING.wrap(engine, _build_fsdp_module=self._shard)
        patches.ADAPTER_STAYS_TRAINABLE.wrap(engine, disable_adapter=self._disable_adapter)
        if engine.model_config.enable_activation_offload:
            reset_offload_between_passes(engine)
        add_plain_entropy(engine)
        role = "ref" if engine.engine_config.forward_only else "rollout"
        self._shared = SharedPrompts(engine, role) if speed.shared_prompt else None
        selects = speed.shared_prompt or speed.response_logits
        self._outputs = ResponseOutputs(engine, trains_entropy) if selects else None
        call_tower_once(engine)
        self.switch(speed)

    @property
    def computed_tokens(self) -> int | None:
        """Return how many tokens this rank computed in the latest batch, or None if it shared no prompts."""
        return self._shared.computed_tokens if self._shared is not None and self._shared.is_on else None

    @property
    def saves_operations(self) -> bool:
        return self.speed.shared_prompt or self.speed.response_logits

    def switch(self, speed: SpeedSettings) -> None:
        """Switch, between passes, to a subset of the fast paths that the constructor was given."""
        self.speed = speed
        if self._shared is not None:
            self._shared.is_on = speed.shared_prompt
        if self._outputs is not None:  # Sharing needs these outputs too, because verl cannot read a pack's rows.
            self._outputs.is_on = self.saves_operations
            self._outputs.in_chunks = speed.response_logits

    def try_out(self, speed: SpeedSettings, rows: Sequence[TokenRow], temperature: float = 1.0) -> list[Tensor]:
        """Return each response's log-probs on these paths. With `skip_old_pass`, the model is in training mode."""
        engine = self._engine
        before = self.speed
        batch = make_trial_batch(rows, engine, speed.shared_prompt, temperature)
        self.switch(speed)
        with engine.eval_mode():
            buffers = [(buffer, buffer.clone()) for buffer in engine.module.buffers()]  # Training may change them.
            engine.module.train(speed.skip_old_pass)
            output = engine.forward_backward_batch(batch, None, forward_only=True)
            engine.module.eval()
            with torch.no_grad():
                for buffer, value in buffers:
                    buffer.copy_(value)
        self.switch(before)
        log_probs = output["model_output"]["log_probs"].values().cpu()
        return [log_probs[places] for places in response_places(batch)]

    def _build(self, stock: Callable[..., Any]) -> Any:
        with patches.ONE_MODEL_AT_A_TIME.during(transformer_impl, apply_monkey_patch=patch_one_model):
            return stock()

    def _shard(self, stock: Callable[..., Any], model: Any) -> Any:
        head = model.get_output_embeddings()
        has_adapter = hasattr(head, "base_layer")
        if not (self._engine.model_config.use_fused_kernels or has_adapter):
            return stock(model)
        select = fsdp_utils._select_fsdp2_wrap_targets

        def select_others(*args: Any) -> list[Any]:
            return [module for module in select(*args) if module is not head]

        with patches.HEAD_WITH_THE_ROOT.during(fsdp_utils, _select_fsdp2_wrap_targets=select_others):
            return stock(model)

    def _disable_adapter(self, stock: Callable[..., Any]) -> Any:
        """Initialise FSDP2 now and no sooner: it also takes up the shards that a sync with the sampler has moved."""
        if isinstance(self._engine.module, FSDPModule):
            self._engine.module._get_fsdp_state()._lazy_init()
        return stock()
