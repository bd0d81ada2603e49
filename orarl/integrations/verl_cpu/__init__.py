"""The CPU back end for verl: a platform, verl's FSDP2 engine on gloo, and a transformers rollout."""

PLATFORM = "orarl_cpu"  # configs/orarl/cpu.yaml gives this to Ray's workers as VERL_PLATFORM
ROLLOUT = "transformers"
SAMPLE_NUMBER = "orarl_sample"  # among a request's sampling settings: which of its prompt's rollouts it is
