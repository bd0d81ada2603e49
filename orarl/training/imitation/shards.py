"""Reads and writes one rank's shards of a model's weights, under FSDP and FSDP2. No call here needs another rank."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from orarl.errors import OraRLError

Shards = dict[str, Tensor]


def find_shards(model: Any, only_trained: bool = False) -> Shards:
    """Return the shards themselves. A pass without a backward half leaves a gathered copy, which this frees first."""
    from torch.distributed.fsdp import FullyShardedDataParallel

    if torch.cuda.is_initialized():  # A host offloads its weights without waiting for the copy.
        torch.cuda.synchronize()
    shards = {}
    if isinstance(model, FullyShardedDataParallel):
        for name, unit in model.named_modules():
            if isinstance(unit, FullyShardedDataParallel) and (handle := unit._handle) is not None:
                flat = handle.flat_param
                if handle.uses_sharded_strategy and not handle.is_sharded(flat):
                    handle.reshard(True)
                if flat.requires_grad or not only_trained:
                    shards[name] = getattr(flat, "_local_shard", flat).detach()
        return shards
    for unit in model.modules():
        if hasattr(unit, "reshard"):
            unit.reshard()
    for name, weight in model.named_parameters():
        if weight.requires_grad or not only_trained:
            shards[name] = weight.detach().to_local() if hasattr(weight, "to_local") else weight.detach()
    return shards


def copy_to_cpu(shards: Mapping[str, Tensor]) -> Shards:
    return {name: shard.to("cpu", copy=True) for name, shard in shards.items()}


def fits(shards: Mapping[str, Tensor], model: Any) -> bool:
    targets = find_shards(model)
    return all(name in targets and targets[name].shape == shard.shape for name, shard in shards.items())


def write_into(model: Any, shards: Mapping[str, Tensor]) -> None:
    targets = find_shards(model)
    for name, shard in shards.items():
        targets[name].copy_(shard)


def save(shards: Mapping[str, Tensor], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    draft = _file_in(folder).with_suffix(".draft")
    torch.save(copy_to_cpu(shards), draft)
    draft.replace(_file_in(folder))


def load(folder: Path, model: Any) -> Shards:
    """Read this rank's shards, and raise unless they suit the model."""
    try:
        shards: Shards = torch.load(_file_in(folder), weights_only=True)
    except OSError as error:
        raise OraRLError(
            f"The run cannot resume without {error.filename}, which its first stage wrote: {error.strerror}. "
            f"Keep the folder `{folder.parent.name}` beside the checkpoints, and resume on as many ranks as before."
        ) from None
    if not fits(shards, model):
        raise OraRLError(f"{folder} holds another model, or shards it otherwise. Resume with the same FSDP settings.")
    return shards


def _file_in(folder: Path) -> Path:
    return folder / f"world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt"
