"""Makes each request to a sampler mean what the trainer will train on, and checks how the sampler read its prompt.

Every request of an agent loop worker passes here: those of validation, of tool loops and to verl's teachers too.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from orarl.errors import OraRLError
from orarl.integrations.verl_plugin import switch
from orarl.integrations.verl_plugin.rollout import patches
from orarl.models.turns import find_stop_ids
from orarl.models.video_tokens import collapse_videos, has_timestamps

_causes: list[str] = []  # in this process
NO_VIDEO_UNDER_SGLANG = (
    "SGLang gives a video the positions of plain text, so its rollouts would come from another prompt than the one "
    "that trains. Sample with vLLM: set actor_rollout_ref.rollout.name=vllm."
)


@contextlib.contextmanager
def _ending_the_run() -> Iterator[None]:
    """Carry an error from an agent loop to the V1 trainer's watchdog. That trainer would log it and drop the row."""
    try:
        yield
    except OraRLError as error:
        _causes.append(str(error))
        raise


def find_cause(_: object) -> str | None:
    """Ray calls this inside an actor, with the actor."""
    return next(iter(_causes), None)


def route_requests(worker: Any) -> None:
    """Make the worker's clients send their requests through `Requests`."""
    clients = [(worker.llm_client, worker.rollout_config.name)]
    if worker.distillation_enabled:
        teachers = worker.teacher_server_manager.teacher_model_configs
        clients += [(worker.teacher_client[key], teacher.inference.name) for key, teacher in teachers.items()]
    for client, sampler in clients:
        patches.CLIENT_REQUESTS.wrap(client, _acquire_server=Requests(sampler, worker.model_config).acquire)


class Requests:
    def __init__(self, sampler: str, model: Any) -> None:
        """`sampler` is verl's name of the sampler, and `model` its config of the model."""
        self._sampler, self._processor = sampler, model.processor
        self._stop_ids = find_stop_ids(model.tokenizer, model.generation_config)

    async def acquire(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[str, Any]:
        """Return a stand-in for the server's handle, of which verl calls only `generate.remote`."""
        name, server = await stock(*args, **kwargs)
        return name, SimpleNamespace(generate=SimpleNamespace(remote=functools.partial(self._send, server)))

    async def _send(self, server: Any, **request: Any) -> Any:
        with _ending_the_run():
            mended = self._mend(request)
        output = await server.generate.remote(**request | mended)
        sent = len(request["prompt_ids"])
        if (read := output.extra_fields.pop(switch.PROMPT_LENGTH, sent)) != sent:
            with _ending_the_run():
                raise OraRLError(
                    f"The sampler made {read} tokens of a prompt that has {sent} in the trainer, so its rollouts would "
                    "not belong to the prompt that trains. The two process this model's images or videos differently. "
                    "Leave the sampler's own mm_processor_kwargs and video_pruning_rate unset, and size the media in "
                    "the data."
                )
        return output

    def _mend(self, request: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments that must change."""
        videos, options = request["video_data"], request["sampling_params"]
        if self._sampler == "sglang":
            if videos:
                raise OraRLError(NO_VIDEO_UNDER_SGLANG)
            # verl starts SGLang without a tokenizer, so it knows only the end tokens in the model's config.
            stop_ids = sorted(self._stop_ids.union(options.get("stop_token_ids") or ()))
            return {"sampling_params": options | {"stop_token_ids": stop_ids}}
        changes = {"request_id": switch.REQUEST_MARK + request["request_id"]}
        if videos and has_timestamps(self._processor):
            changes["prompt_ids"] = collapse_videos(request["prompt_ids"], videos, self._processor)
        return changes
