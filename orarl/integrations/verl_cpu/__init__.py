"""The CPU back end for verl: a platform, verl's FSDP engines on gloo, and a transformers rollout."""

PLATFORM = "orarl_cpu"  # Both presets give this to Ray's workers as VERL_PLATFORM.
REHEARSAL = "ORARL_REHEARSAL"  # configs/orarl/rehearsal.yaml also sets this variable for them.
BFLOAT16 = "ORARL_CPU_BFLOAT16"  # With this variable at 1, the processor's own instructions compute in that precision.
ROLLOUT = "transformers"
FROZEN_ROLLOUT = "vllm"  # Under this name the back end serves teachers and reward models.
SAMPLE_NUMBER = "orarl_sample"  # This sampling setting says which of its prompt's rollouts a request is.


def do_nothing(*args: object, **kwargs: object) -> None:
    """Stand in for a function that only an accelerator needs."""
