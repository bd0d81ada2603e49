"""Cuts what verl spends on each rollout apart from the model. verl imports this module in the learning benchmarks.

verl makes four calls between Ray's actors for each rollout, and with a two-layer model they are most of a step. Here
the agent worker asks the load balancer only once for the one server, sends the waiting requests to that server
together, and runs verl's reward worker in its own process and thread. The same code still samples, scores and trains,
and tests/e2e/test_fewer_calls.py checks that the gradients stay the same. No benchmark of speed uses this module.
"""

import asyncio
import copy
import functools
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from omegaconf import DictConfig

from orarl.integrations.patching import Patch, when_imported

AGENT_WORKER = Patch(
    target="verl.experimental.agent_loop.agent_loop:AgentLoopWorker",
    members=("generate_sequences",),
    reason="verl makes four calls between actors for each rollout.",
    remove_when="verl makes them once for a batch.",
)
SERVER = replace(AGENT_WORKER, target="orarl.integrations.verl_cpu.server:RolloutServer", members=("generate_all",))
SETTINGS = Patch(
    target="omegaconf:DictConfig",
    members=("__getattr__",),
    reason="verl reads a dozen settings for each rollout, and OmegaConf resolves each of them afresh.",
    remove_when="verl reads them once.",
)


class Requests:
    """Collects the requests that an agent worker makes in one turn of its event loop, and sends them in one call."""

    def __init__(self, server: Any) -> None:
        self._server = server
        self._waiting: list[dict[str, Any]] = []

    async def generate(self, **request: Any) -> Any:
        if not self._waiting:
            self._sending = asyncio.create_task(self._send())
        place = len(self._waiting)
        self._waiting.append(request)
        return (await self._sending)[place]

    async def _send(self) -> Any:
        await asyncio.sleep(0)
        requests, self._waiting = self._waiting, []
        return await self._server.generate_all.remote(requests)


async def _generate_all(server: Any, requests: list[dict[str, Any]]) -> Any:
    prompts = list(dict.fromkeys(tuple(request["prompt_ids"]) for request in requests))
    has_media = any(request["image_data"] or request["video_data"] for request in requests)
    if not (has_media or server._callers) and len(set(map(len, prompts))) == 1:
        _read_together(server._sampler, prompts)
    return await asyncio.gather(*(server.generate(**request) for request in requests))


def _read_together(sampler: Any, prompts: list[tuple[int, ...]]) -> None:
    """Give an idle sampler the contexts of these equally long prompts, from one forward pass."""
    import torch

    from orarl.models.cpu.contexts import Contexts, _forward

    tokens = torch.tensor(prompts)
    mask, positions = torch.ones_like(tokens), torch.arange(tokens.shape[1]).expand_as(tokens)
    with torch.inference_mode():
        together = Contexts(*_forward(sampler._model, tokens, mask, positions, None), mask, positions[:, -1])
    places = {prompt: place for place, prompt in enumerate(prompts)}
    sampler._read = lambda prompt, media: (
        together.take([places[prompt]]) if prompt in places else Contexts.read(sampler._model, prompt, media)
    )


async def _shorten_calls(worker: Any) -> None:
    from verl.experimental.reward_loop.reward_loop import RewardLoopWorker

    logging.getLogger("verl.utils.tokenizer.continuous_token_wiring").setLevel(logging.ERROR)  # a line for each rollout
    SETTINGS.set(DictConfig, __getattr__=_remember(DictConfig.__getattr__))
    asyncio.get_running_loop().set_default_executor(_AtOnce())
    client, rewards = worker.llm_client, RewardLoopWorker(worker.config)
    name, server = await client._acquire_server("any request")
    batching = _like_an_actor(generate=Requests(server).generate)

    async def acquire(*_: Any, **__: Any) -> tuple[str, Any]:
        return name, batching

    async def compute_score(data: Any) -> Any:
        data.non_tensor_batch = copy.deepcopy(data.non_tensor_batch)  # The reward manager writes into `extra_info`.
        return await rewards.compute_score(data)

    client._acquire_server, client._release_server = acquire, lambda *_, **__: None
    worker.reward_loop_worker_handles = [_like_an_actor(compute_score=compute_score)]


def _remember(read: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
    """Return a reader that keeps each value. An agent worker's config never changes."""
    known: dict[tuple[int, str], tuple[Any, Any]] = {}

    def read_once(config: Any, key: str) -> Any:
        if (id(config), key) not in known:
            known[id(config), key] = read(config, key), config  # While the config is held, its id stays its own.
        return known[id(config), key][0]

    return read_once


class _AtOnce(ThreadPoolExecutor):
    """Runs a function in the caller's thread."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        result: Future[Any] = Future()
        result.set_result(function(*args, **kwargs))
        return result


def _like_an_actor(**methods: Callable[..., Any]) -> Any:
    return SimpleNamespace(**{name: SimpleNamespace(remote=method) for name, method in methods.items()})


def _patch_worker(kind: Any) -> None:
    stock = kind.generate_sequences

    @functools.wraps(stock)  # Ray must see a coroutine function, so `Patch.wrap` would not do.
    async def generate_sequences(worker: Any, batch: Any) -> Any:
        if not hasattr(worker, "shortening"):
            worker.shortening = asyncio.create_task(_shorten_calls(worker))
        await worker.shortening
        return await stock(worker, batch)

    AGENT_WORKER.set(kind, generate_sequences=generate_sequences)


AGENT_WORKER.on_import(_patch_worker)
# The trainer sends the class to the server's process, which imports verl before it has defined that class.
when_imported("verl.trainer.ppo.ray_trainer", lambda _: SERVER.set_on_import(generate_all=_generate_all))
