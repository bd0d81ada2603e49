"""Loaded as `model.external_lib`, it gives each rollout the next response that queues.json lists for its prompt.

In the tool loop, a response is a list of turns.
"""

import json
import os
from collections import Counter
from pathlib import Path

import wrapt

ASKED = Counter()
LOOPS = {"single_turn_agent_loop": "SingleTurnAgentLoop", "tool_agent_loop": "ToolAgentLoop"}


async def replay(run, loop, args, row):
    from orarl.integrations.verl_plugin.rollout.loops import Replay

    if not isinstance(loop.server_manager, Replay):  # An oracle's is one already.
        prompt = row["raw_prompt"][0]["content"]
        queue = json.loads(Path(os.environ["PROBE_DIR"], "queues.json").read_text())[prompt]
        turns = queue[ASKED[prompt] % len(queue)]
        ASKED[prompt] += 1
        turns = [turns] if isinstance(turns, str) else turns
        loop.server_manager = Replay([[*loop.tokenizer.encode(turn), loop.tokenizer.eos_token_id] for turn in turns], 0)
    return await run(*args, **row)


for file, name in LOOPS.items():
    wrapt.register_post_import_hook(
        lambda module, name=name: wrapt.wrap_function_wrapper(getattr(module, name), "run", replay),
        f"verl.experimental.agent_loop.{file}",
    )
