"""verl's agent loop, client and vLLM server, with vLLM's real processor in the place of its engine."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest
import torch

pytest.importorskip("vllm", reason="needs the environment of `scripts/setup_layer.sh vllm`")

from qwen_vl_utils import vision_process
from verl import DataProto
from verl.experimental.agent_loop.agent_loop import AgentLoopWorker
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.llm_server import FullyAsyncLLMServerClient, LLMServerClient
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer
from vllm.config import ModelConfig
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.outputs import CompletionOutput, RequestOutput

from orarl import OraRLError
from orarl.integrations.verl_cpu.server import MediaReader
from orarl.models.media import read_video
from tests.qwen_like import FAMILIES, make_config, make_processor, make_tokenizer
from tests.tiny_vision import write_image, write_video
from tests.verl_config import verl_config

PROMPTS = {
    "text": ["Hello"],
    "images": ["wide.png", "tall.png", "Which?"],
    "video": ["long.mp4", "When?"],
    "clip": ["clip", "When?"],
    "text before a video": ["Watch: ", "long.mp4"],
    "videos and an image": ["long.mp4", "short.mp4", "and:", "clip", "wide.png", "Which?"],
}


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    """A model without weights, and the media."""
    folder, tokenizer = tmp_path_factory.mktemp(request.param), make_tokenizer()
    make_config(request.param, tokenizer).save_pretrained(folder)
    make_processor(request.param, tokenizer).save_pretrained(folder)
    write_image(folder / "wide.png", 128, 64)
    write_image(folder / "tall.png", 64, 96, seed=1)
    write_video(folder / "long.mp4", seconds=12)
    write_video(folder / "short.mp4", seconds=2, width=96, seed=1)
    return folder


@pytest.fixture(autouse=True)
def _read_with_pyav(monkeypatch):
    monkeypatch.setitem(vision_process.VIDEO_READER_BACKENDS, vision_process.get_video_reader_backend(), read_video)


class Engine:
    """Keeps what vLLM's processor makes of a request, and answers it with one token."""

    def __init__(self, folder, **options):
        config = ModelConfig(model=str(folder), max_model_len=4096, dtype="float32", mm_processor_cache_gb=0, **options)
        self._processor = MULTIMODAL_REGISTRY.create_processor(config)

    async def generate(self, prompt, request_id, **_):
        self.request = prompt
        self.made = self._processor(
            prompt["prompt_token_ids"], self._processor.info.parse_mm_data(prompt["multi_modal_data"])
        )
        answer = CompletionOutput(0, "", [40], None, None, finish_reason="stop")
        yield RequestOutput(request_id, None, self.made["prompt_token_ids"], None, [answer], finished=True)


def sample(folder, parts, engine, *overrides, client=LLMServerClient, is_validation=False):
    """Return the row that the trainer gets, and the server."""
    config = verl_config(
        f"actor_rollout_ref.model.path='{folder}'",
        "actor_rollout_ref.rollout.name=vllm",
        "actor_rollout_ref.rollout.calculate_log_probs=false",
        "actor_rollout_ref.rollout.max_model_len=4096",
        "data.max_prompt_length=2048",
        *overrides,
    )
    server, roles = object.__new__(vLLMHttpServer), config.actor_rollout_ref
    server.config, server.model_config = omega_conf_to_dataclass(roles.rollout), omega_conf_to_dataclass(roles.model)
    server.engine, server.global_steps, server.replica_rank = engine, 0, 0
    server._disaggregation_role, server._submission_paused, server._admitting = None, False, 0

    class Client(client):
        async def _acquire_server(self, *_, **__):
            return "the server", SimpleNamespace(generate=SimpleNamespace(remote=server.generate))

        def _release_server(self, *_, **__):
            pass

    prompts = np.empty(1, object)
    prompts[0] = [{"role": "user", "content": [as_part(folder, part) for part in parts]}]
    batch = DataProto(None, {"raw_prompt": prompts}, {"validate": is_validation})
    return asyncio.run(AgentLoopWorker(config, Client(config)).generate_sequences(batch)), server


def as_part(folder, part):
    small = {"min_pixels": 32 * 32, "max_pixels": 64 * 96}
    if part == "clip":
        return as_part(folder, "long.mp4") | {"video_start": 6.0, "video_end": 9.0, "orarl_clip": True}
    kind = {"png": "image", "mp4": "video"}.get(part[-3:])
    return {"type": kind, kind: str(folder / part), **small} if kind else {"type": "text", "text": part}


def trained_prompt(row):
    prompt = row.batch["prompts"][0]
    return prompt[row.batch["attention_mask"][0, : len(prompt)].bool()].tolist()


@pytest.mark.parametrize("name", PROMPTS)
def test_vllm_reads_the_tokens_and_the_pixels_that_train(folder, name):
    engine = Engine(folder)
    row, server = sample(folder, PROMPTS[name], engine, "algorithm.adv_estimator=orarl")
    assert engine.made["prompt_token_ids"] == trained_prompt(row)
    trained = row.non_tensor_batch["multi_modal_inputs"][0]
    for kind, pixels in {"image": "pixel_values", "video": "pixel_values_videos"}.items():
        items = engine.made["mm_kwargs"].get(kind, ())
        assert len(items) == len(trained.get(f"{kind}_grid_thw", ()))
        if items:
            torch.testing.assert_close(torch.cat([item[pixels].data for item in items]), trained[pixels])

    media, reader = engine.request["multi_modal_data"], MediaReader(server.model_config.processor)
    if seen := reader.read(engine.request["prompt_token_ids"], media.get("image"), media.get("video"), None):
        assert list(seen.prompt) == engine.made["prompt_token_ids"]  # The CPU sampler does the same.


@pytest.mark.parametrize("options", [{"is_validation": True}, {"client": FullyAsyncLLMServerClient}])
def test_so_it_does_in_validation_and_for_the_asynchronous_trainer(folder, options):
    engine = Engine(folder)
    row, _ = sample(folder, PROMPTS["video"], engine, "+orarl=fast", **options)
    assert engine.made["prompt_token_ids"] == trained_prompt(row)


def test_stock_verl_is_left_as_it_is_and_the_cpu_sampler_shows_its_fault(folder):
    engine = Engine(folder)
    row, server = sample(folder, PROMPTS["video"], engine)
    assert not [name for name in row.non_tensor_batch if "orarl" in name]
    if "qwen2" in folder.name:
        assert engine.made["prompt_token_ids"] == trained_prompt(row)
        return
    assert len(engine.made["prompt_token_ids"]) > len(trained_prompt(row))
    videos = engine.request["multi_modal_data"]["video"]
    with pytest.raises(OraRLError, match="vLLM would sample from a corrupted prompt"):
        MediaReader(server.model_config.processor).read(trained_prompt(row), None, videos, None)


def test_a_sampler_that_sizes_an_image_in_its_own_way_stops_the_run(folder):
    engine = Engine(folder, mm_processor_kwargs={"min_pixels": 256 * 256, "max_pixels": 512 * 512})
    with pytest.raises(OraRLError, match=r"The sampler made \d+ tokens of a prompt that has \d+ in the trainer"):
        sample(folder, PROMPTS["images"], engine, "algorithm.adv_estimator=orarl")
