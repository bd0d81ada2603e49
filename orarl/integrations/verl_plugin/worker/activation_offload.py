"""Resets verl's activation offload before each micro-batch. `patches.FRESH_OFFLOAD` says why."""

from collections.abc import Callable
from typing import Any

from verl.utils import activation_offload

from orarl.integrations.verl_plugin.worker import patches


def reset_offload_between_passes(engine: Any) -> None:
    """Call this before the engine builds its model."""
    handlers = []  # verl makes none for a model of few layers.
    make_context = activation_offload.get_activation_offload_context

    def make_and_keep(*args: Any, **kwargs: Any) -> Any:
        context, commit = make_context(*args, **kwargs)
        handlers.append(context.offload_handler)
        return context, commit

    def shard(stock: Callable[..., Any], model: Any) -> Any:
        with patches.FIND_OFFLOAD_HANDLER.during(activation_offload, get_activation_offload_context=make_and_keep):
            return stock(model)

    def reset() -> None:
        for handler in handlers:
            handler.groupid_reset()
            patches.RESET_HANDLER.set(handler, offloaded_group_count=0, tensor_tag_to_buf={}, group_offload_mapping={})

    def step(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        reset()
        return stock(*args, **kwargs)

    def run_batch(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = stock(*args, **kwargs)
        reset()  # What the last micro-batch left would stay in memory while the sampler runs.
        return output

    patches.FRESH_OFFLOAD.wrap(engine, _build_fsdp_module=shard, forward_step=step, forward_backward_batch=run_batch)
