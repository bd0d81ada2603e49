"""Loaded as `model.external_lib`. The process that PROBE_CRASH names is killed in the middle of step 3."""

import functools
import inspect
import os
import signal

import ray
import spy  # noqa: F401 (it records the run)
import torch
from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


def kill_controller():
    ray.kill(ray.get_actor("TransferQueueController", namespace="transfer_queue"))


def crash_in(owner, method, is_due, kill):
    original = getattr(owner, method)

    @functools.wraps(original)
    def crashing(self, *args, **kwargs):
        if is_due(self, dict(zip(inspect.signature(original).parameters, (self, *args), strict=False)) | kwargs):
            kill()
        return original(self, *args, **kwargs)

    setattr(owner, method, crashing)


def is_last_rank_s_update(engine, options):
    is_last = torch.distributed.get_rank() == torch.distributed.get_world_size() - 1
    return is_last and getattr(engine, "spied_step", 0) == 3 and not options["forward_only"]


def is_first_rollout(loop, row):
    return row.get("global_steps") == 3 and row["session_id"] == 0


CRASHES = {
    "training worker": (FSDPEngineWithLMHead, "forward_step", is_last_rank_s_update, kill_self),
    "agent loop worker": (SingleTurnAgentLoop, "run", is_first_rollout, kill_self),
    "TransferQueue controller": (SingleTurnAgentLoop, "run", is_first_rollout, kill_controller),
}
crash_in(*CRASHES[os.environ["PROBE_CRASH"]])
