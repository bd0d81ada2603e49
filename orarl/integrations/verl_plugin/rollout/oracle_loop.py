"""verl's single-turn agent loop, with a group's sessions sharing one prompt, and one of them replaying the oracle.

Only the sampler is replaced, so the oracle's tokens, position ids and reward take the stock path.
"""

import asyncio
from dataclasses import dataclass
from typing import Any, ClassVar, TypedDict

from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop
from verl.workers.rollout.replica import TokenOutput

from orarl.integrations.verl_plugin import switch
from orarl.integrations.verl_plugin.rollout import pixels

GROUP_COLUMN = "orarl_group"  # a `Group` on each prompt


class Group(TypedDict):
    sessions: int  # all run on one agent worker
    oracle_ids: list[int]  # what the last session replays; empty if it samples too
    stores_pixels: bool  # in TransferQueue, which would hold a copy for each row


@dataclass(frozen=True)
class _Replay:
    token_ids: list[int]
    weights_version: int

    async def generate(self, sampling_params: dict[str, Any], **_: Any) -> TokenOutput:
        return TokenOutput(
            token_ids=self.token_ids,
            # All rows of a batch need the same fields. The trainer never reads these zeros.
            log_probs=[0.0] * len(self.token_ids) if sampling_params.get("logprobs") else None,
            stop_reason="completed",
            extra_fields=dict.fromkeys(("global_steps", "min_global_steps", "max_global_steps"), self.weights_version),
        )


@dataclass(frozen=True)
class _Prompt:
    media: dict[str, Any]  # decoded
    token_ids: list[int]
    processed: dict[str, Any]  # all that the processor made of it
    row_inputs: dict[str, Any] | None  # each row's `multi_modal_inputs`; None leaves them to verl


class OracleLoop(SingleTurnAgentLoop):
    """verl builds a new loop object for each session."""

    _begun: ClassVar[dict[str, tuple["asyncio.Task[_Prompt]", int]]] = {}  # by uid, until the last session has begun
    _prompt: _Prompt

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        group, uid = row[GROUP_COLUMN], row["uid"]
        task, sessions = (
            self._begun.pop(uid) if uid in self._begun else (asyncio.create_task(self._build_prompt(row)), 0)
        )
        if sessions + 1 < group["sessions"]:
            self._begun[uid] = task, sessions + 1
        self._prompt = await task

        is_oracle = bool(group["oracle_ids"]) and row.get("session_id") == group["sessions"] - 1
        if is_oracle:
            self.server_manager = _Replay(group["oracle_ids"], int(row["global_steps"]) - 1)
        output = await super().run(sampling_params, **row)
        output.mm_processor_output = None  # a video's pixels for SGLang, which has answered; V1 would store them
        if (inputs := self._prompt.row_inputs) is not None:
            # RayPPOTrainer's oracle returns alone, and then gets its group's.
            output.multi_modal_data = {switch.ROW_INPUTS: pixels.split(inputs)[1] if is_oracle else inputs}
        return output

    async def process_multi_modal_info(self, messages: list[Any]) -> dict[str, Any]:
        return self._prompt.media

    async def ct_build_initial_tokens(self, messages: list[Any], mm_inputs_out: dict[str, Any], **_: Any) -> list[int]:
        mm_inputs_out.update(self._prompt.processed)
        return list(self._prompt.token_ids)

    async def _build_prompt(self, row: dict[str, Any]) -> _Prompt:
        messages, processed = list(row["raw_prompt"]), dict[str, Any]()
        media = await super().process_multi_modal_info(messages)
        self._assert_mm_supported(bool(media))
        token_ids = await super().ct_build_initial_tokens(messages, **media, mm_inputs_out=processed)
        # Other processors make inputs for each token of the response too, so only their decoding is shared.
        if not hasattr(self.processor, "get_rope_index") or "audios" in media:
            return _Prompt(media, token_ids, processed, None)
        inputs = pixels.as_row_inputs(processed)
        if row[GROUP_COLUMN]["stores_pixels"]:
            inputs = await pixels.store(row["uid"], inputs)
        return _Prompt(media, token_ids, processed, inputs)
