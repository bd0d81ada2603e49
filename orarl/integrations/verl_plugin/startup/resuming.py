"""Finds the checkpoint from which verl would resume, and says at launch if this run cannot load it."""

import json
from collections.abc import Iterator
from pathlib import Path

from omegaconf import DictConfig

from orarl.integrations.verl_plugin import switch
from orarl.integrations.verl_plugin.checkpoints import find_actor


def find_resume_problems(config: DictConfig) -> Iterator[str]:
    trainer, engine = config.trainer, config.actor_rollout_ref.actor.strategy
    folder = {"auto": trainer.default_local_dir, "resume_path": trainer.resume_from_path}.get(trainer.resume_mode)
    actor = find_actor(folder) if folder else None
    if actor is None or engine not in switch.FSDP_ENGINES or not (path := Path(actor, "fsdp_config.json")).exists():
        return
    saved = json.loads(path.read_bytes())
    theirs = f"{switch.FSDP_ENGINES[saved['FSDP_version'] - 1]} on {saved['world_size']} rank(s)"
    ours = f"{engine} on {trainer.nnodes * trainer.n_gpus_per_node} rank(s)"
    if theirs != ours:
        yield (
            f"It would resume from {actor.parent}, which is of {theirs}, and this run has {ours}. "
            "To start afresh, set trainer.default_local_dir to a new folder."
        )
