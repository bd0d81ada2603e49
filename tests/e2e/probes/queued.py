"""Loaded as `model.external_lib`, it gives each rollout the next response that queues.json lists for its prompt.

A response such as `9 late|Other.` is held back until the prompt `Other.` has been asked for its ninth rollout.
"""

import asyncio
import json
import os
from collections import Counter
from pathlib import Path

import wrapt

ASKED = Counter()


async def wait_for_third_round(prompt):
    while ASKED[prompt] <= 8:
        await asyncio.sleep(0.05)


async def replay(run, loop, args, row):
    from orarl.integrations.verl_plugin.rollout.replay import Replay

    if not isinstance(loop.server_manager, Replay):  # An oracle's is one already.
        prompt = row["raw_prompt"][0]["content"]
        queue = json.loads(Path(os.environ["PROBE_DIR"], "queues.json").read_text())[prompt]
        text, _, awaited = queue[ASKED[prompt]].partition("|")
        ASKED[prompt] += 1
        if awaited:
            await asyncio.wait_for(wait_for_third_round(awaited), 300)
        loop.server_manager = Replay([[*loop.tokenizer.encode(text), loop.tokenizer.eos_token_id]], 0)
    return await run(*args, **row)


wrapt.register_post_import_hook(
    lambda module: wrapt.wrap_function_wrapper(module.SingleTurnAgentLoop, "run", replay),
    "verl.experimental.agent_loop.single_turn_agent_loop",
)
