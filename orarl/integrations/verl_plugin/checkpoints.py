"""Turns verl's sharded checkpoints into models that transformers can load."""

import os
import subprocess
import sys
from pathlib import Path

from orarl.errors import OraRLError

_LATEST = "latest_checkpointed_iteration.txt"


def find_actor(name: str) -> Path | None:
    """Return the actor's folder, given that folder, its step's or its run's. Return None for any other model."""
    folder = Path(os.path.expanduser(name))
    if not os.path.isdir(folder):
        return None
    if (folder / _LATEST).is_file():
        folder /= f"global_step_{(folder / _LATEST).read_text().strip()}"
    return next((path for path in (folder / "actor", folder) if (path / "huggingface").is_dir()), None)


def merge(actor: Path, target: Path, trust_remote_code: bool) -> Path:
    """Merge the shards with verl's own merger, which writes bfloat16, and return the model's folder."""
    if any((actor / "huggingface").glob("*.safetensors")):  # The run saved `hf_model` too.
        return actor / "huggingface"
    backend = "fsdp" if (actor / "fsdp_config.json").exists() else "megatron"
    command = [sys.executable, "-m", "verl.model_merger", "merge", "--backend", backend]
    command += ["--local_dir", str(actor), "--target_dir", str(target)]
    if trust_remote_code:
        command.append("--trust-remote-code")
    print(f"Merging the shards of {actor}.", file=sys.stderr)
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        last_line = result.stderr.strip().split("\n")[-1]
        raise OraRLError(f"verl's model merger failed on {actor}: {last_line}")
    return target
