"""Connects one rollout server to each training rank, through verl's two rollout interfaces."""

from collections.abc import Iterable
from typing import Any

import ray
import torch
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica

from orarl.integrations.verl_cpu.server import RolloutServer

_BUCKET_BYTES = 32 << 20


def _server_name(rank: int) -> str:
    return f"orarl_cpu_rollout_{rank}"


class Replica(RolloutReplica):
    """Starts a server for the trainer. `self.servers` stays empty, so verl's sleep and wake do nothing."""

    async def launch_servers(self) -> None:
        self._server_address = _server_name(self.replica_rank)
        server = ray.remote(RolloutServer).options(
            name=self._server_address, num_cpus=0, max_concurrency=self.max_concurrency
        )
        self._server_handle = server.remote(self.config, self.model_config)


class WeightSender(BaseRollout):
    """Sends a worker's weights to its server, a few tensors at a time, so that no third copy of the model exists."""

    async def update_weights(
        self, weights: Iterable[tuple[str, torch.Tensor]], global_steps: int | None = None, **_: Any
    ) -> None:
        server = ray.get_actor(_server_name(torch.distributed.get_rank()))
        bucket: dict[str, Any] = {}
        for name, tensor in weights:
            bucket[name] = tensor.detach().float().numpy().copy()  # verl may reuse it, as when it unmerges an adapter
            if sum(array.nbytes for array in bucket.values()) > _BUCKET_BYTES:
                await server.load_weights.remote(bucket)
                bucket = {}
        await server.load_weights.remote(bucket)
        await server.finish_loading.remote(global_steps)

    async def resume(self, tags: list[str]) -> None:
        """The server holds no GPU memory to take back."""

    async def release(self) -> None:
        """The server holds no GPU memory to give up."""
