"""Loaded as `model.external_lib`. It records the rows and the rate of each update that has no advantages.

With PROBE_DIE_AFTER set, the worker dies when it has made that many of those updates.
"""

import os

import torch
from spy import append
from verl.workers.engine.fsdp.transformer_impl import FSDPEngine

updates = 0


def record(self, data, function, forward_only=False, run=FSDPEngine.forward_backward_batch):
    global updates
    if not forward_only and "advantages" not in data:
        if str(updates) == os.environ.get("PROBE_DIE_AFTER"):
            os._exit(1)
        updates += 1
        rows = [[data[name][number].tolist() for name in ("prompts", "responses")] for number in range(len(data))]
        append(f"imitated-{torch.distributed.get_rank()}", {"rows": rows, "rate": self.optimizer.param_groups[0]["lr"]})
    return run(self, data, function, forward_only)


FSDPEngine.forward_backward_batch = record
