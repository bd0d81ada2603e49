"""Starts verl's activation offload afresh for each micro-batch.

Its handler counts layers up in the forward pass, and relies on the backward pass to count them down again. That does
not reach a frozen vision tower, and the self-check has none, so the next micro-batch would fail.
"""

from typing import Any

from verl.utils import activation_offload

from orarl.integrations.verl_plugin.worker import patches


class FreshOffload:
    """Make this before the engine builds its model."""

    def __init__(self, engine: Any) -> None:
        self._handlers: list[Any] = []  # verl makes none for a model of few layers
        self._shard, engine._build_fsdp_module = engine._build_fsdp_module, self._shard_and_find_handler
        self._step, engine.forward_step = engine.forward_step, self._forward_step
        self._run, engine.forward_backward_batch = engine.forward_backward_batch, self._run_batch

    def _shard_and_find_handler(self, model: Any) -> Any:
        make = activation_offload.get_activation_offload_context

        def make_and_note(*args: Any, **kwargs: Any) -> Any:
            context, commit = make(*args, **kwargs)
            self._handlers.append(context.offload_handler)
            return context, commit

        with patches.FIND_OFFLOAD_HANDLER.during(activation_offload, get_activation_offload_context=make_and_note):
            return self._shard(model)

    def _forward_step(self, *args: Any, **kwargs: Any) -> Any:
        self._reset()
        return self._step(*args, **kwargs)

    def _run_batch(self, *args: Any, **kwargs: Any) -> Any:
        output = self._run(*args, **kwargs)
        self._reset()  # what the last micro-batch left would stay while the sampler runs
        return output

    def _reset(self) -> None:
        for handler in self._handlers:
            handler.groupid_reset()
            handler.offloaded_group_count = 0
            handler.tensor_tag_to_buf.clear()
            handler.group_offload_mapping.clear()
