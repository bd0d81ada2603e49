"""Splits a trial into two launches of verl, of which the second trains the model that the first one saves.

The second launch also resumes from the first one's checkpoint, but loads no weights and no optimizer from it. It thus
counts the steps on and continues in the data where the first stopped, and its KL reference is the saved model.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from orarl.errors import OraRLError
from orarl.integrations.launch.local_run import parse_overrides

CHECKPOINTS = "checkpoints"
ONLY_AT_THE_END = 1_000_000_000  # With any frequency, verl validates and saves after the last step.
SECOND_STAGE_OVERRIDES = ("trainer.resume_mode=resume_path", "actor_rollout_ref.actor.checkpoint.load_contents=[]")
_STEPS = "trainer.total_training_steps"
_MODEL = "actor/huggingface"


def check_stages(config: Any) -> None:
    """Raise for a command that cannot be split."""
    model = config.actor_rollout_ref.model
    actor = config.actor_rollout_ref.actor
    if config.trainer.total_training_steps is None:
        raise OraRLError(f"the steps are split between two stages, so their number must be known. Set {_STEPS}.")
    if model.lora_rank > 0 or model.lora.rank > 0 or model.lora_adapter_path:
        raise OraRLError("LoRA cannot be used, because verl saves no whole model for the second stage to start from.")
    if actor.strategy not in ("fsdp", "fsdp2"):
        raise OraRLError(f"the first stage's model is saved by FSDP, but the actor's strategy is {actor.strategy}.")
    if config.trainer.default_hdfs_dir is not None:
        raise OraRLError("the second stage resumes, which verl cannot do with trainer.default_hdfs_dir. Remove it.")
    scheduler = actor.optim.warmup_style or actor.optim.lr_scheduler_type
    if scheduler != "constant":
        raise OraRLError(
            f"the second stage would get only part of a {scheduler} schedule, because verl plans it for all the steps. "
            "Set actor_rollout_ref.actor.optim.lr_scheduler_type=constant."
        )


def first_stage_overrides(total_steps: int, share: float) -> list[str]:
    """Return the overrides that end a launch after its share of the steps, and make it save a Hugging Face model."""
    steps = round(total_steps * share)
    if not 0 < steps < total_steps:
        raise OraRLError(f"each stage needs a step, but --sft-share {share:g} gives SFT {steps} of {total_steps}.")
    saving = [f"trainer.save_freq={ONLY_AT_THE_END}", "actor_rollout_ref.actor.checkpoint.save_contents=[hf_model]"]
    return [f"{_STEPS}={steps}", *saving]


def second_stage_paths(first_arguments: Sequence[str], first_folder: Path) -> dict[str, Path]:
    checkpoint = _locate_checkpoint(first_arguments, first_folder)
    return {"trainer.resume_from_path": checkpoint, "actor_rollout_ref.model.path": checkpoint / _MODEL}


def has_checkpoint(first_arguments: Sequence[str], first_folder: Path) -> bool:
    """Return whether the model and the place in the data are there. Without the latter, verl would only warn."""
    checkpoint = _locate_checkpoint(first_arguments, first_folder)
    return (checkpoint / "data.pt").exists() and any((checkpoint / _MODEL).glob("*.safetensors"))


def _locate_checkpoint(arguments: Sequence[str], folder: Path) -> Path:
    steps = parse_overrides([argument for argument in arguments if argument.startswith(f"{_STEPS}=")])[_STEPS]
    return folder / CHECKPOINTS / f"global_step_{steps}"
