"""The CPU rollout server, on verl's real config and without Ray."""

import asyncio

import pytest
from verl.utils.config import omega_conf_to_dataclass

from orarl import OraRLError
from orarl.integrations.verl_cpu.server import RolloutServer
from tests.tiny_model import END, make_model, save_tiny_model
from tests.verl_config import verl_config

PROMPT = [5, 6, 7]


@pytest.fixture(scope="module")
def make_server(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("model"))

    def make(*overrides):
        overrides = ("name=transformers", "prompt_length=8", "response_length=300", *overrides)
        config = verl_config(
            f"actor_rollout_ref.model.path='{folder}'",
            "+actor_rollout_ref.model.override_config.attn_implementation=sdpa",
            *(f"actor_rollout_ref.rollout.{override}" for override in overrides),
        ).actor_rollout_ref
        return RolloutServer(omega_conf_to_dataclass(config.rollout), config.model)

    return make


def ask(server, *settings, prompt=PROMPT, **media):
    async def together():
        return await asyncio.gather(*(server.generate("id", prompt, options, **media) for options in settings))

    return [output.token_ids for output in asyncio.run(together())]


def test_requests_that_arrive_together_keep_their_own_settings(make_server):
    greedy, sampled = {"temperature": 0, "max_tokens": 5}, {"temperature": 1.0, "max_tokens": 7, "ignore_eos": True}
    first, second, third, fourth = ask(make_server("max_num_seqs=3"), greedy, sampled, greedy, sampled)
    assert first == third
    assert second != fourth
    assert [len(first), len(second)] == [5, 7]


def test_a_seed_repeats_its_samples_and_they_end_with_the_turn(make_server):
    samples = ask(make_server("seed=1"), *[{}] * 4)
    assert samples == ask(make_server("seed=1"), *[{}] * 4)
    assert samples != ask(make_server("seed=2"), *[{}] * 4)
    assert all(tokens[-1] == END or len(tokens) == 300 for tokens in samples)
    assert min(map(len, samples)) < 300


def test_an_abort_returns_what_exists_and_later_requests_wait_for_the_resume(make_server):
    server, endless = make_server(), {"ignore_eos": True, "temperature": 0}

    async def abort_and_resume():
        running = asyncio.create_task(server.generate("id", PROMPT, endless))
        await asyncio.sleep(0)
        await asyncio.sleep(0)  # The sampler has now begun its first token.
        await server.abort_all_requests()
        start = await running
        waiting = asyncio.create_task(server.generate("id", PROMPT + start.token_ids, endless | {"max_tokens": 5}))
        assert (await asyncio.wait([waiting], timeout=0.2))[1] == {waiting}
        await server.resume_generation()
        return start, await waiting

    start, rest = asyncio.run(abort_and_resume())
    assert (start.stop_reason, len(start.token_ids), rest.stop_reason) == ("aborted", 1, "completed")
    assert [start.token_ids + rest.token_ids] == ask(make_server(), endless | {"max_tokens": 6})


def test_what_it_cannot_honour_is_an_error(make_server):
    server = make_server()
    with pytest.raises(OraRLError, match="min_p"):
        ask(server, {"min_p": 0.1})
    with pytest.raises(OraRLError, match="only for models like Qwen-VL"):
        ask(server, {}, image_data=[object()])
    with pytest.raises(OraRLError, match="no audio"):
        ask(server, {}, audio_data=[object()])
    with pytest.raises(OraRLError, match="no room"):
        ask(server, {}, prompt=[5] * 308)


def test_a_weight_that_was_not_sent_is_an_error(make_server):
    server, (*sent, (unsent, _)) = make_server(), make_model().state_dict().items()
    asyncio.run(server.load_weights({name: value.numpy() for name, value in sent}))
    with pytest.raises(OraRLError, match=f"did not send {unsent}"):
        asyncio.run(server.finish_loading(1))
