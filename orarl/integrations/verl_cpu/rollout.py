"""Connects the CPU's servers to verl through its two rollout interfaces. Each training rank has a rollout server."""

import contextlib
import os
from collections.abc import Iterable
from typing import Any

import ray
import torch
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica

from orarl.integrations.verl_cpu import REHEARSAL
from orarl.integrations.verl_cpu.server import RolloutServer
from orarl.models.unrounded import Unrounded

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

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        await self._server_handle.abort_all_requests.remote()

    async def resume_generation(self) -> None:
        await self._server_handle.resume_generation.remote()


class FrozenReplica(RolloutReplica):
    """Starts a teacher or a reward model. verl allows those only under an engine's name, so this one has vLLM's."""

    async def init_colocated(self, resource_pool: Any) -> None:
        """The server needs none of the workers that verl would start on the pool."""
        await self.launch_servers()

    async def launch_servers(self) -> None:
        from orarl.integrations.verl_cpu.frozen_servers import RewardServer, TeacherServer

        kind = RewardServer if self.is_reward_model else TeacherServer
        self._server_handle = ray.remote(kind).options(num_cpus=0).remote(self.model_config)
        if self.is_reward_model:
            self._server_address = await self._server_handle.start.remote()
        else:
            self._server_address = f"orarl_cpu_teacher{self.name_suffix}_{self.replica_rank}"
            await self._server_handle.__ray_ready__.remote()


class WeightSender(BaseRollout):
    """Sends a worker's weights to its server, a few tensors at a time, so that no third copy of the model exists."""

    async def update_weights(
        self, weights: Iterable[tuple[str, torch.Tensor]], global_steps: int | None = None, **_: Any
    ) -> None:
        server = ray.get_actor(_server_name(torch.distributed.get_rank()))
        bucket: dict[str, Any] = {}
        # verl rounds a merged adapter to bfloat16 as it yields it. A run in float32 would then sample another model.
        is_exact = self.config.dtype == "float32" and not os.environ.get(REHEARSAL)
        with Unrounded() if is_exact else contextlib.nullcontext():
            for name, tensor in weights:
                bucket[name] = tensor.detach().float().numpy().copy()  # verl may reuse the tensor.
                if sum(array.nbytes for array in bucket.values()) > _BUCKET_BYTES:
                    await server.load_weights.remote(bucket)
                    bucket = {}
        await server.load_weights.remote(bucket)
        await server.finish_loading.remote(global_steps)

    async def resume(self, tags: list[str]) -> None:
        """The server holds no GPU memory to take back."""

    async def release(self) -> None:
        """The server holds no GPU memory to give up."""
