"""What verl's client sends to SGLang in a run of ours. tests/vllm has the same for vLLM, with its real processor."""

import asyncio
from types import SimpleNamespace

import pytest
from transformers import GenerationConfig
from verl.experimental.agent_loop.agent_loop import AgentLoopWorker
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.replica import TokenOutput

from orarl import OraRLError
from tests.tiny_model import END, save_tiny_model
from tests.verl_config import verl_config

OTHER_END = 7


def send(folder, estimator, **request):
    """Return the request as the server gets it."""
    GenerationConfig(eos_token_id=OTHER_END).save_pretrained(save_tiny_model(folder))
    roles = f"actor_rollout_ref.model.path='{folder}'", "actor_rollout_ref.rollout.name=sglang"
    config, received = verl_config(*roles, f"algorithm.adv_estimator={estimator}"), {}

    async def generate(**arguments):
        received.update(arguments)
        return TokenOutput(token_ids=[END])

    class Client(LLMServerClient):
        async def _acquire_server(self, *_, **__):
            return "the server", SimpleNamespace(generate=SimpleNamespace(remote=generate))

        def _release_server(self, *_, **__):
            pass

    asyncio.run(AgentLoopWorker(config, Client(config)).llm_client.generate("id", prompt_ids=[5, 6], **request))
    return received


def test_sglang_stops_where_an_oracle_does_and_where_a_tool_parser_asks(tmp_path):
    options = {"temperature": 1.0, "stop_token_ids": [9]}
    sent = send(tmp_path, "orarl", sampling_params=options)["sampling_params"]
    assert sent == {"temperature": 1.0, "stop_token_ids": [END, OTHER_END, 9]}
    assert send(tmp_path, "grpo", sampling_params=options)["sampling_params"]["stop_token_ids"] == [9]


def test_a_video_that_the_launch_did_not_see_is_refused_too(tmp_path):
    with pytest.raises(OraRLError, match="SGLang gives a video the positions of plain text"):
        send(tmp_path, "orarl", sampling_params={}, mm_processor_output=[{"format": "processor_output"}])
