"""Finds a run's checkpoint, and joins its shards."""

import contextlib
import io
import json
import os
from pathlib import Path
from typing import Any

from orarl.errors import OraRLError
from orarl.integrations.installed_host import require_verl

CONFIGS = "huggingface"  # In an actor's folder, this one holds the model's config and its tokenizer.
_LATEST, _LATEST_OF_EASYR1 = "latest_checkpointed_iteration.txt", "checkpoint_tracker.json"


def find_actor(name: str) -> Path | None:
    """Return the actor's folder, given that folder, its step's or its run's. Return None for any other model."""
    folder = Path(os.path.expanduser(name))
    if not os.path.isdir(folder):
        return None
    if (folder / _LATEST).is_file():
        folder /= f"global_step_{(folder / _LATEST).read_text().strip()}"
    elif (folder / _LATEST_OF_EASYR1).is_file():
        folder /= f"global_step_{json.loads((folder / _LATEST_OF_EASYR1).read_bytes())['last_global_step']}"
    return next((path for path in (folder / "actor", folder) if (path / CONFIGS).is_dir()), None)


def read_weights(actor: Path, trust_remote_code: bool) -> dict[str, Any]:
    """Return the actor's whole tensors, in the precision and under the names that it had in training."""
    from safetensors.torch import load_file

    if sizes := {int(path.stem.split("_")[3]) for path in actor.glob("model_world_size_*_rank_*.pt")}:
        if len(sizes) > 1:
            raise OraRLError(f"{actor} holds the shards of several runs, on {sorted(sizes)} ranks. Remove the older.")
        return _merge_shards(actor, sizes.pop(), trust_remote_code)
    if files := sorted((actor / CONFIGS).glob("*.safetensors")):  # The run saved only `hf_model`.
        return {name: tensor for file in files for name, tensor in load_file(file).items()}
    raise OraRLError(f"{actor} holds no weights of FSDP. For another engine, use: python -m verl.model_merger")


def _merge_shards(actor: Path, ranks: int, trust_remote_code: bool) -> dict[str, Any]:
    require_verl("Reading a checkpoint")
    from verl.model_merger.base_model_merger import ModelMergerConfig
    from verl.model_merger.fsdp_model_merger import FSDPModelMerger

    from orarl.models.unrounded import Unrounded

    class Merger(FSDPModelMerger):
        def _get_world_size(self) -> int:
            return ranks  # EasyR1 has the same shards, but not the file from which verl reads this.

        def save_hf_model_and_tokenizer(self, state_dict: dict[str, Any]) -> None:
            self.weights = state_dict

    places = {"local_dir": str(actor), "hf_model_config_path": str(actor / CONFIGS)}
    try:
        merger = Merger(ModelMergerConfig("merge", "fsdp", trust_remote_code=trust_remote_code, **places))
        with Unrounded(), contextlib.redirect_stdout(io.StringIO()):
            merger.merge_and_save()
    except Exception as error:  # A damaged shard may raise anything.
        raise OraRLError(f"verl's model merger cannot read {actor}: {type(error).__name__}: {error}") from error
    return merger.weights
