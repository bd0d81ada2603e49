"""The index of the patches to verl's agent loops and their reader of videos. Every `import verl` loads this file."""

import functools
from collections.abc import Callable
from typing import Any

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
TIMES_OF_A_CLIP = Patch(
    target="qwen_vl_utils.vision_process",
    members=("fetch_video",),
    reason="Most of its readers number a clip's frames from the start of the file, so Qwen3-VL's timestamps would "
    "disagree with the annotation. Only the entries that `orarl data prepare` marked are changed.",
    remove_when="It can number frames from `video_start`.",
)


def install() -> None:
    classes = {switch.ORACLE_LOOP: "oracle_loop.OracleLoop", switch.DIALOGUE_LOOP: "dialogue_loop.DialogueLoop"}
    loops = {name: {"_target_": f"{__package__}.{path}"} for name, path in classes.items()}
    ORACLE_LOOP.on_import(lambda module: module._agent_loop_registry.update(loops))
    REUSE_ROW_INPUTS.wrap_on_import(_compute_multi_modal_inputs=_reuse_or_compute)
    GUARD_SCORES.wrap_on_import(_compute_score=_score_guarded, _postprocess=_join_rows)
    TIMES_OF_A_CLIP.wrap_on_import(fetch_video=_fetch_clip)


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
        from orarl.models.video import count_from_first_frame

        count_from_first_frame(video)
    return video


def _reuse_or_compute(compute: Callable[..., Any], worker: Any, output: Any, input_ids: Any) -> Any:
    inputs = (output.multi_modal_data or {}).get(switch.ROW_INPUTS)
    return compute(worker, output, input_ids) if inputs is None else dict(inputs)  # verl takes entries out of it.
