"""verl's sharded checkpoints, as models that transformers can load."""

import os
import subprocess
import sys
from pathlib import Path

from orarl.errors import OraRLError

_LATEST = "latest_checkpointed_iteration.txt"


def find_actor(name: str) -> Path | None:
    """In a run's folder of checkpoints, in one step's, or itself. None for any other model."""
    if not os.path.isdir(folder := Path(name).expanduser()):
        return None
    if (folder / _LATEST).is_file():
        folder /= f"global_step_{(folder / _LATEST).read_text().strip()}"
    return next((path for path in (folder / "actor", folder) if (path / "huggingface").is_dir()), None)


def merge(actor: Path, target: Path, trust_remote_code: bool) -> Path:
    """With verl's own merger, which writes bfloat16. Returns the model's folder."""
    if any((actor / "huggingface").glob("*.safetensors")):  # the run saved `hf_model` too
        return actor / "huggingface"
    backend = "fsdp" if (actor / "fsdp_config.json").exists() else "megatron"
    command = [sys.executable, "-m", "verl.model_merger", "merge", "--backend", backend]
    command += ["--local_dir", str(actor), "--target_dir", str(target), *["--trust-remote-code"] * trust_remote_code]
    print(f"Merging the shards of {actor}.", file=sys.stderr)
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise OraRLError(f"verl's model merger failed on {actor}: {result.stderr.strip().rpartition(chr(10))[2]}")
    return target
