"""Loaded as `model.external_lib`, it makes each rollout the one that script.json names. It is also their reward."""

import json
import os
from pathlib import Path

import wrapt


def replay(run, loop, args, row):
    from orarl.integrations.verl_plugin.rollout.loops import Replay

    responses = json.loads(Path(os.environ["PROBE_DIR"], "script.json").read_text())[row["raw_prompt"][0]["content"]]
    if row["session_id"] < len(responses):
        tokens = [*loop.tokenizer.encode(responses[row["session_id"]]), loop.tokenizer.eos_token_id]
        loop.server_manager = Replay([tokens], 0)
    return run(*args, **row)


def compute_score(solution_str, **_):
    return int(solution_str[0]) / 9


def compute_accuracy(solution_str, **_):
    return {"score": compute_score(solution_str), "acc": int(solution_str[0])}


if __name__ == "script":
    wrapt.register_post_import_hook(
        lambda module: wrapt.wrap_function_wrapper(module.SingleTurnAgentLoop, "run", replay),
        "verl.experimental.agent_loop.single_turn_agent_loop",
    )
