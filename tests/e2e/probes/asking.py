"""A user's reward function that asks the run's reward model, which exists only once the run has started it."""

import aiohttp


async def compute_score(solution_str, extra_info, reward_router_address, **_):
    text = f"<turn>{extra_info['question']}<end><turn>{solution_str}<end>"
    url, request = f"http://{reward_router_address}/classify", {"input": text, "use_activation": False}
    async with aiohttp.ClientSession() as session, session.post(url, json=request) as reply:
        return (await reply.json())["data"][0]["probs"][0]
