"""Runs the user's own agent loop. For the oracle only the sampler is replaced, so the real tools answer its calls."""

from typing import Any

import hydra
from verl.experimental.agent_loop import agent_loop

from orarl.errors import OraRLError
from orarl.integrations.verl_plugin import switch
from orarl.integrations.verl_plugin.rollout.replay import Replay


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
