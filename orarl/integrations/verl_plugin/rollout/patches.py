"""The index of the patches to verl's agent loops, samplers and reader of videos. Every `import verl` loads this."""

import functools
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from orarl.errors import OraRLError
from orarl.integrations.patching import Patch
from orarl.integrations.verl_plugin import switch

ORACLE_LOOP = Patch(
    target="verl.experimental.agent_loop.agent_loop",
    members=("_agent_loop_registry",),
    reason="The public `register` needs our class, which cannot be imported while verl's package is half loaded.",
    remove_when="`register` takes the name of a class.",
)
REUSE_ROW_INPUTS = Patch(
    target="verl.experimental.agent_loop.agent_loop:AgentLoopWorker",
    members=("_compute_multi_modal_inputs",),
    reason="It runs the processor on a prompt's media twice for every row. Our loop has already done so for the group.",
    remove_when="An agent loop can return the processor's outputs.",
)
GUARD_SCORES = Patch(
    target="verl.experimental.agent_loop.agent_loop:AgentLoopWorker",
    members=("_compute_score", "_postprocess"),
    reason="It waits for ever for a score, and takes None, NaN or text for one. It also needs the same further values "
    "of every row.",
    remove_when="verl checks a score, and can leave a row out under both trainers.",
)
CLIENT_REQUESTS = Patch(
    target="verl.workers.rollout.llm_server:LLMServerClient",
    members=("_acquire_server",),
    reason="verl sends vLLM a placeholder for each frame of a video with timestamps, where it needs one for the video "
    "(verl issue 5024). It sends SGLang no stop tokens (verl issue 5649).",
    remove_when="verl mends both, and compares the sampler's prompt with its own.",
)
# The worker has the processor that its clients' requests need.
WORKER_S_CLIENTS = replace(CLIENT_REQUESTS, target=GUARD_SCORES.target, members=("__init__",))
TIMESTAMPS_APART = Patch(
    target="verl.experimental.agent_loop.agent_loop:AgentLoopBase",
    members=("ct_build_initial_tokens",),
    reason="transformers 5.9 may join a video's first timestamp and the text before it in one token. vLLM never does.",
    remove_when="verl needs transformers 5.10, which keeps a tag between the two.",
)
REPORT_PROMPT_LENGTH = Patch(
    target="verl.workers.rollout.vllm_rollout.vllm_async_server",
    members=("extract_prompt_logprobs",),
    reason="The server does not say how many tokens vLLM made of a prompt. It hands every result to this function.",
    remove_when="It returns that number.",
)
TIMES_OF_A_CLIP = Patch(
    target="qwen_vl_utils.vision_process",
    members=("fetch_video",),
    reason="Most of its readers number a clip's frames from the start of the file, so Qwen3-VL's timestamps would "
    "disagree with the annotation. Only the entries that `orarl data prepare` marked are changed.",
    remove_when="It can number frames from `video_start`.",
)

_logged: set[str] = set()


def install() -> None:
    classes = {switch.ORACLE_LOOP: "OracleLoop", switch.DIALOGUE_LOOP: "DialogueLoop"}
    loops = {name: {"_target_": f"{__package__}.loops.{path}"} for name, path in classes.items()}
    ORACLE_LOOP.on_import(lambda module: module._agent_loop_registry.update(loops))
    REUSE_ROW_INPUTS.wrap_on_import(_compute_multi_modal_inputs=_reuse_or_compute)
    GUARD_SCORES.wrap_on_import(_compute_score=_score_guarded, _postprocess=_join_rows)
    WORKER_S_CLIENTS.wrap_on_import(__init__=_make_worker)
    TIMESTAMPS_APART.wrap_on_import(ct_build_initial_tokens=_tokenize_as_vllm)
    REPORT_PROMPT_LENGTH.wrap_on_import(extract_prompt_logprobs=_report_prompt_length)
    TIMES_OF_A_CLIP.wrap_on_import(fetch_video=_fetch_clip)


def _make_worker(initialize: Callable[..., None], worker: Any, *args: Any, **kwargs: Any) -> None:
    initialize(worker, *args, **kwargs)
    if switch.is_selected(worker.config):
        from orarl.integrations.verl_plugin.rollout.requests import route_requests

        route_requests(worker)
        logging.getLogger("verl.utils.tokenizer.continuous_token_wiring").addFilter(_is_new)


def _is_new(record: logging.LogRecord) -> bool:
    """verl repeats for every rollout that it has no builder of prompts for the model's family."""
    is_new = record.getMessage() not in _logged
    _logged.add(record.getMessage())
    return is_new


async def _tokenize_as_vllm(tokenize: Callable[..., Any], loop: Any, *args: Any, **kwargs: Any) -> list[int]:
    prompt = await tokenize(loop, *args, **kwargs)
    if kwargs.get("videos") and switch.is_selected(loop.config):
        from orarl.models.video_tokens import has_timestamps, separate_timestamps

        prompt = separate_timestamps(prompt, loop.processor) if has_timestamps(loop.processor) else prompt
        if len(prompt) > (limit := loop.rollout_config.prompt_length):
            raise OraRLError(f"A prompt with videos takes {len(prompt)} tokens, over data.max_prompt_length={limit}.")
    return prompt


def _report_prompt_length(
    extract: Callable[..., None], output: Any, num_prompt_logprobs: Any, result_dict: Any
) -> None:
    extract(output, num_prompt_logprobs, result_dict)
    if output.request_id.startswith(switch.REQUEST_MARK):
        result_dict[switch.PROMPT_LENGTH] = len(output.prompt_token_ids)


@functools.cache
def _find_guard(worker: Any) -> Any:
    if not switch.is_selected(worker.config):
        return None
    from orarl.integrations.verl_plugin.rollout.scoring import GuardedScoring

    return GuardedScoring(worker)


def _score_guarded(compute: Callable[..., Any], worker: Any, outputs: list[Any], kwargs: dict[str, Any]) -> Any:
    call, guard = functools.partial(compute, worker, outputs, kwargs), _find_guard(worker)
    return call() if guard is None else guard.score(call, outputs[-1], kwargs)


def _join_rows(join: Callable[..., Any], worker: Any, inputs: list[Any], *args: Any, **kwargs: Any) -> Any:
    if (guard := _find_guard(worker)) is not None:
        guard.fill_extras(inputs)
    return join(worker, inputs, *args, **kwargs)


def _fetch_clip(fetch: Callable[..., Any], ele: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    video = fetch(ele, *args, **kwargs)
    if ele.get(switch.CLIP_MARK):
        from orarl.models.media import count_from_first_frame

        count_from_first_frame(video)
    return video


def _reuse_or_compute(compute: Callable[..., Any], worker: Any, output: Any, input_ids: Any) -> Any:
    inputs = (output.multi_modal_data or {}).get(switch.ROW_INPUTS)
    return compute(worker, output, input_ids) if inputs is None else dict(inputs)  # verl takes entries out of it.
