"""The CPU back end for verl: a platform, verl's FSDP engines on gloo, and a transformers rollout."""

PLATFORM = "orarl_cpu"  # both presets give this to Ray's workers as VERL_PLATFORM
REHEARSAL = "ORARL_REHEARSAL"  # a variable that configs/orarl/rehearsal.yaml gives them too
ROLLOUT = "transformers"
SAMPLE_NUMBER = "orarl_sample"  # among a request's sampling settings: which of its prompt's rollouts it is
