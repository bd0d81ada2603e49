"""The agent loops in which one row of a group replays its oracle, in a single turn or in a dialogue."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypedDict

import hydra
from verl.experimental.agent_loop import agent_loop
from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop
from verl.workers.rollout.replica import TokenOutput

from orarl.errors import OraRLError
from orarl.integrations.verl_plugin import switch
from orarl.integrations.verl_plugin.rollout import pixels
from orarl.training.rows import Prompt

GROUP_FORMAT = 1  # The asynchronous trainer's checkpoints hold a `Group` for each prompt that is under way.


class Group(TypedDict):
    orarl_format: int
    sessions: int  # how many rows the group has; all of them run on one agent worker
    oracle_turns: list[list[int]]  # what the last session replays; if there are none, it samples like the others
    loop: str  # the name of the user's agent loop, or empty text for verl's single turn
    stores_pixels: bool  # whether to store the pixels once, because TransferQueue would keep a copy for each row


def describe_group(prompt: Prompt, rollouts: int, *, stores_pixels: bool) -> Group:
    return Group(
        orarl_format=GROUP_FORMAT,
        sessions=rollouts + bool(prompt.oracle.turns),
        oracle_turns=prompt.oracle.turns,
        loop=prompt.loop,
        stores_pixels=stores_pixels,
    )


def name_loop(group: Group) -> str:
    """Return the name of the agent loop that verl must run for this group."""
    if not group["loop"]:
        return switch.ORACLE_LOOP
    return switch.DIALOGUE_LOOP if group["oracle_turns"] else group["loop"]


class Replay:
    """Answers each request with the oracle's next turn. This is no dataclass, which Hydra would turn into a config."""

    def __init__(self, turns: Sequence[list[int]], weights_version: int) -> None:
        self.turns, self._weights_version = turns, weights_version
        self.given: list[list[int]] = []

    @classmethod
    def of_row(cls, row: Mapping[str, Any]) -> "Replay | None":
        """Return the replay if this session of an agent loop is its group's oracle."""
        group = row[switch.GROUP_COLUMN]
        is_oracle = group["oracle_turns"] and row.get("session_id") == group["sessions"] - 1
        return cls(group["oracle_turns"], int(row["global_steps"]) - 1) if is_oracle else None

    async def generate(self, *_: Any, sampling_params: dict[str, Any], **__: Any) -> TokenOutput:
        if len(self.given) == len(self.turns):
            raise OraRLError(
                f"The agent loop asks for another turn after all {len(self.turns)} of the oracle's. End the oracle "
                "with an assistant's message that calls no tool."
            )
        turn, stop_ids = self.turns[len(self.given)], sampling_params.get("stop_token_ids") or ()
        length = next((place for place, token in enumerate(turn, 1) if token in stop_ids), len(turn))
        self.given.append(turn[:length])  # Some of verl's tool parsers stop the sampler at the end of a call.
        return TokenOutput(
            token_ids=self.given[-1],
            # All rows of a batch need the same fields. The trainer never reads these zeros.
            log_probs=[0.0] * length if sampling_params.get("logprobs") else None,
            stop_reason="completed",
            extra_fields=dict.fromkeys(("global_steps", "min_global_steps", "max_global_steps"), self._weights_version),
        )


@dataclass(frozen=True)
class _Prompt:
    media: dict[str, Any]  # the decoded images, videos and audio
    token_ids: list[int]
    processed: dict[str, Any]  # everything that the processor made of the prompt
    row_inputs: dict[str, Any] | None  # each row's `multi_modal_inputs`; None leaves them to verl


class OracleLoop(SingleTurnAgentLoop):
    """verl's single-turn agent loop, changed so that a group's rows share one prompt and one row replays the oracle.

    verl runs one session for each row, in a new loop object. Only the oracle's sampler is replaced, so verl pads,
    positions and scores the oracle exactly as it does a rollout.
    """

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


class DialogueLoop:
    def __init__(self, **arguments: Any) -> None:
        """Keep the arguments that verl gives every agent loop."""
        self._arguments = arguments

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        name, replay = row[switch.GROUP_COLUMN]["loop"], Replay.of_row(row)
        registry = agent_loop._agent_loop_registry
        if name not in registry:
            raise OraRLError(f"verl has no agent loop named {name}. It has {', '.join(registry)}.")
        arguments = self._arguments if replay is None else self._arguments | {"server_manager": replay}
        output = await hydra.utils.instantiate(registry[name], **arguments).run(sampling_params, **row)
        if replay is not None and not isinstance(output, list):  # The trainer refuses a loop that returns several rows.
            _require_whole(replay, output.response_ids)
        return output


def _require_whole(replay: Replay, response: list[int]) -> None:
    if len(replay.given) < len(replay.turns):
        raise OraRLError(
            f"The agent loop ended after {len(replay.given)} of the oracle's {len(replay.turns)} turns. Either "
            "actor_rollout_ref.rollout.multi_turn.format does not find the tool call in that turn, or the oracle "
            "exceeds multi_turn.max_assistant_turns, multi_turn.max_user_turns or data.max_response_length."
        )
    last = replay.given[-1]
    if not any(response[start : start + len(last)] == last for start in reversed(range(len(response)))):
        raise OraRLError("With the tools' answers the oracle exceeds data.max_response_length, and it is never cut.")
