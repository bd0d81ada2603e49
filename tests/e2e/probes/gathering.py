"""A sharded model's gradient, whole on every rank, under either version of FSDP. It needs only torch."""

import torch
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP


@torch.no_grad()
def gather_gradients(module):
    """By the names of the weights that have one. All ranks must call this."""
    if not isinstance(module, FSDP):
        return {name: w.grad.full_tensor().cpu() for name, w in module.named_parameters() if w.grad is not None}
    # FSDP 1 gathers only weights, so the gradients take their place for a moment. NaN marks those that have none.
    shards = [(shard, shard.clone()) for shard in module.parameters()]
    for shard, _ in shards:
        shard.fill_(torch.nan) if shard.grad is None else shard.copy_(shard.grad)
    with FSDP.summon_full_params(module, writeback=False):
        found = {name: weight.cpu().clone() for name, weight in module.named_parameters() if weight.requires_grad}
    for shard, weights in shards:
        shard.copy_(weights)
    return {name: gradient for name, gradient in found.items() if not gradient.isnan().all()}
