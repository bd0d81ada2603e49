"""verl's single-turn agent loop, in which one session of each prompt replays the oracle instead of sampling.

Only the sampler is replaced, so the oracle's prompt, media, position ids and reward take the stock path.
"""

from dataclasses import dataclass
from typing import Any

from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop
from verl.workers.rollout.replica import TokenOutput

ORACLE_COLUMN = "orarl_oracle"  # on each prompt: {"session": which session replays, "token_ids": what it replays}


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


class OracleLoop(SingleTurnAgentLoop):
    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        oracle = row[ORACLE_COLUMN]
        if row["session_id"] == oracle["session"]:  # verl builds a new loop object for each session
            self.server_manager = _Replay(oracle["token_ids"], int(row["global_steps"]) - 1)
        return await super().run(sampling_params, **row)
