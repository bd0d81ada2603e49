"""verl's single-turn agent loop, changed so that a group's rows share one prompt and one row replays the oracle.

verl runs one session of the loop for each row. Only the oracle's sampler is replaced, so verl pads, positions and
scores the oracle exactly as it does a rollout.
"""

import asyncio
from dataclasses import dataclass
from typing import Any, ClassVar

from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop

from orarl.integrations.verl_plugin import switch
from orarl.integrations.verl_plugin.rollout import pixels
from orarl.integrations.verl_plugin.rollout.replay import Replay


@dataclass(frozen=True)
class _Prompt:
    media: dict[str, Any]  # the decoded images, videos and audio
    token_ids: list[int]
    processed: dict[str, Any]  # everything that the processor made of the prompt
    row_inputs: dict[str, Any] | None  # each row's `multi_modal_inputs`; None leaves them to verl


class OracleLoop(SingleTurnAgentLoop):
    """verl builds a new loop object for each session."""

    # By group, until its last session has begun: the task that builds its prompt, and the sessions begun so far.
    _begun: ClassVar[dict[str, tuple["asyncio.Task[_Prompt]", int]]] = {}
    _prompt: _Prompt

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        group, uid = row[switch.GROUP_COLUMN], row["uid"]
        if uid not in self._begun:
            self._begun[uid] = asyncio.create_task(self._build_prompt(row)), 0
        task, sessions = self._begun.pop(uid)
        if sessions + 1 < group["sessions"]:
            self._begun[uid] = task, sessions + 1
        self._prompt = await task

        if (replay := Replay.of_row(row)) is not None:
            self.server_manager = replay
        output = await super().run(sampling_params, **row)
        has_teacher = self.config.distillation.enabled  # verl's own teachers are shown the media after this.
        if not has_teacher:
            output.mm_processor_output = None  # only SGLang needed these pixels, and the V1 trainer would store them
        inputs = self._prompt.row_inputs
        if inputs is not None:
            media = output.multi_modal_data if has_teacher else {}
            # Under RayPPOTrainer the oracle comes alone, and then shares the pixels of its group's rollouts.
            shares_pixels = replay is not None and group["sessions"] > 1
            output.multi_modal_data = media | {switch.ROW_INPUTS: pixels.split(inputs)[1] if shares_pixels else inputs}
        return output

    async def process_multi_modal_info(self, messages: list[Any]) -> dict[str, Any]:
        return self._prompt.media

    async def ct_build_initial_tokens(self, messages: list[Any], mm_inputs_out: dict[str, Any], **_: Any) -> list[int]:
        mm_inputs_out.update(self._prompt.processed)
        return list(self._prompt.token_ids)

    async def _build_prompt(self, row: dict[str, Any]) -> _Prompt:
        messages = list(row["raw_prompt"])
        processed: dict[str, Any] = {}
        media = await super().process_multi_modal_info(messages)
        self._assert_mm_supported(bool(media))
        token_ids = await super().ct_build_initial_tokens(messages, **media, mm_inputs_out=processed)
        # Other processors make inputs for each token of the response too, so only their decoding is shared.
        if not hasattr(self.processor, "get_rope_index") or "audios" in media:
            return _Prompt(media, token_ids, processed, None)
        inputs = pixels.as_row_inputs(processed)
        if row[switch.GROUP_COLUMN]["stores_pixels"]:
            inputs = await pixels.store(row["uid"], inputs)
        return _Prompt(media, token_ids, processed, inputs)
