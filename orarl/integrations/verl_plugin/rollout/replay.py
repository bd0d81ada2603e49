"""What the trainer tells the agent loops about a group, and the stand-in for the sampler that replays its oracle."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from verl.workers.rollout.replica import TokenOutput

from orarl.errors import OraRLError
from orarl.integrations.verl_plugin import switch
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
