"""Loaded as `model.external_lib`. The worker that PROBE_CRASH names kills itself in the middle of step 3."""

import functools
import os
import signal

import spy  # noqa: F401 (it records the run)
import torch
from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead


def crash_in(owner, method, is_due):
    original = getattr(owner, method)

    @functools.wraps(original)
    def crashing(self, *args, **kwargs):
        if is_due(self, kwargs):
            os.kill(os.getpid(), signal.SIGKILL)
        return original(self, *args, **kwargs)

    setattr(owner, method, crashing)


def is_last_rank_s_update(engine, options):
    is_last = torch.distributed.get_rank() == torch.distributed.get_world_size() - 1
    return is_last and engine.spied_step == 3 and not options["forward_only"]


if os.environ["PROBE_CRASH"] == "agent loop":
    crash_in(SingleTurnAgentLoop, "run", lambda _, row: row.get("global_steps") == 3)
else:
    crash_in(FSDPEngineWithLMHead, "forward_step", is_last_rank_s_update)
