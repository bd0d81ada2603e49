"""The passes of one model on verl's FSDP engine: its fast paths, for any rows and in any order of passes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from verl.utils import fsdp_utils
from verl.workers.engine.fsdp import transformer_impl

from orarl.config import SpeedSettings
from orarl.integrations.verl_plugin.worker import patches
from orarl.integrations.verl_plugin.worker.activation_offload import FreshOffload
from orarl.integrations.verl_plugin.worker.fast_inputs import SharedPrompts
from orarl.integrations.verl_plugin.worker.fast_outputs import ResponseOutputs
from orarl.integrations.verl_plugin.worker.isolation import patch_one_model
from orarl.integrations.verl_plugin.worker.plain_entropy import PlainEntropy
from orarl.integrations.verl_plugin.worker.token_rows import make_trial_batch, response_places
from orarl.integrations.verl_plugin.worker.towers import call_tower_once
from orarl.models.passes.packing import TokenRow


class FsdpPasses:
    """Make this before the engine builds its model. Each part wraps those that were made before it."""

    def __init__(self, engine: Any, speed: SpeedSettings, trains_entropy: bool) -> None:
        self._engine = engine
        self._build, engine._build_module = engine._build_module, self._build_module
        self._shard, engine._build_fsdp_module = engine._build_fsdp_module, self._shard_module
        self._disable, engine.disable_adapter = engine.disable_adapter, self._disable_adapter
        if engine.model_config.enable_activation_offload:
            FreshOffload(engine)
        PlainEntropy(engine)
        self._shared = SharedPrompts(engine) if speed.shared_prompt else None
        selects = speed.shared_prompt or speed.response_logits
        self._outputs = ResponseOutputs(engine, trains_entropy) if selects else None
        call_tower_once(engine)
        self.switch(speed)

    @property
    def computed_tokens(self) -> int | None:
        """In the latest batch on this rank, if it shared its prompts."""
        return self._shared.computed_tokens if self._shared is not None and self._shared.is_on else None

    def switch(self, speed: SpeedSettings) -> None:
        """Between passes, to some of the fast paths that it was made with."""
        self.speed = speed
        if self._shared is not None:
            self._shared.is_on = speed.shared_prompt
        if self._outputs is not None:  # a pack has no rows that verl could read, so sharing needs this too
            self._outputs.is_on = speed.shared_prompt or speed.response_logits
            self._outputs.in_chunks = speed.response_logits

    def try_out(self, speed: SpeedSettings, rows: Sequence[TokenRow]) -> list[Tensor]:
        """Each response's log-probs on these paths. Under `skip_old_pass` they come from the mode of an update."""
        engine, before = self._engine, self.speed
        batch = make_trial_batch(rows, engine, together=speed.shared_prompt)
        self.switch(speed)
        with engine.eval_mode():
            buffers = [(buffer, buffer.clone()) for buffer in engine.module.buffers()]  # that mode may keep statistics
            engine.module.train(speed.skip_old_pass)
            output = engine.forward_backward_batch(batch, None, forward_only=True)
            engine.module.eval()
            with torch.no_grad():
                for buffer, value in buffers:
                    buffer.copy_(value)
        self.switch(before)
        log_probs = output["model_output"]["log_probs"].values().cpu()
        return [log_probs[places] for places in response_places(batch)]

    def _build_module(self) -> Any:
        with patches.ONE_MODEL_AT_A_TIME.during(transformer_impl, apply_monkey_patch=patch_one_model):
            return self._build()

    def _shard_module(self, model: Any) -> Any:
        head = model.get_output_embeddings()
        has_adapter = hasattr(head, "base_layer")
        if not (self._engine.model_config.use_fused_kernels or has_adapter):
            return self._shard(model)
        select = fsdp_utils._select_fsdp2_wrap_targets

        def select_others(*args: Any) -> list[Any]:
            return [module for module in select(*args) if module is not head]

        with patches.HEAD_WITH_THE_ROOT.during(fsdp_utils, _select_fsdp2_wrap_targets=select_others):
            return self._shard(model)

    def _disable_adapter(self) -> Any:
        """FSDP2 notes what trains at the first pass. That may be the reference's, in which nothing does.

        It must not do so any sooner, because it then also takes up the shards that a sync with the sampler has moved.
        """
        if isinstance(self._engine.module, FSDPModule):
            self._engine.module._get_fsdp_state()._lazy_init()
        return self._disable()
