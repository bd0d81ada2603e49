"""What verl's adaptations of Qwen's models get wrong beside transformers 5, mended on one model."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def repair(model: Any) -> None:
    if model.config.model_type in ("qwen2_vl", "qwen2_5_vl"):
        # For a micro-batch without media, verl calls the tower on a blank image and takes its record for a tensor.
        model.model.visual.register_forward_hook(lambda _, __, output: getattr(output, "pooler_output", output))
    if model.config.model_type in ("qwen3_5", "qwen3_5_moe"):
        for module in model.modules():
            rule: Any = getattr(module, "chunk_gated_delta_rule", None)
            if rule is not None and rule.__module__.startswith("transformers."):
                module.chunk_gated_delta_rule = _for_one_row(rule)


def _for_one_row(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Without flash-linear-attention, the recurrence accepts the borders of packed rows and ignores them.

    verl calls it for each row once it sees no such argument.
    """

    def run(
        *states: Tensor,
        g: Tensor,
        beta: Tensor,
        initial_state: Tensor | None,
        output_final_state: bool,
        use_qk_l2norm_in_kernel: bool,
    ) -> Any:
        options = {"output_final_state": output_final_state, "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel}
        return rule(*states, g=g, beta=beta, initial_state=initial_state, **options)

    return run
