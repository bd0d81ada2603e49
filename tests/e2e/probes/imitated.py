"""Loaded as `model.external_lib`. It records the rows and the rate of each update that has no advantages.

With PROBE_DIE_AFTER set, the worker dies when it has made that many of those updates.
"""

import os

import torch
from spy import append
from torch.optim.optimizer import register_optimizer_step_pre_hook
from verl.workers.engine.fsdp.transformer_impl import FSDPEngine

updates, waiting = 0, []


def record(self, data, function, forward_only=False, run=FSDPEngine.forward_backward_batch):
    global updates
    if not forward_only and "advantages" not in data:
        if str(updates) == os.environ.get("PROBE_DIE_AFTER"):
            os._exit(1)
        updates += 1
        rows = [[data[name][number].tolist() for name in ("prompts", "responses")] for number in range(len(data))]
        waiting.append(rows)
    return run(self, data, function, forward_only)


def add_the_rate(optimizer, *_):
    while waiting:
        update = {"rows": waiting.pop(0), "rate": optimizer.param_groups[0]["lr"]}
        append(f"imitated-{torch.distributed.get_rank()}", update)


FSDPEngine.forward_backward_batch = record
register_optimizer_step_pre_hook(add_the_rate)
