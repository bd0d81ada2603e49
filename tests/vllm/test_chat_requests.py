"""What `orarl eval --server` sends, as vLLM's own classes read it, and an export as vLLM's config reads it."""

import threading
from collections import deque

import pytest
import torch

pytest.importorskip("vllm", reason="needs the environment of `scripts/setup_layer.sh vllm`")

from vllm.config import ModelConfig
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

from orarl.toolkit.export import export
from orarl.toolkit.generate.answers import Chat
from orarl.toolkit.generate.chat_server import ChatServer
from tests.evaluation.serving import Server, parsed
from tests.tiny_model import make_model, make_tokenizer
from tests.tiny_vision import write_image, write_video

OF_THE_MODEL = {"temperature": 0.6, "top_p": 0.8, "top_k": 20, "min_p": 0.1, "repetition_penalty": 1.05}


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_no_field_is_unknown_and_the_model_s_own_sampling_is_off(tmp_path, monkeypatch, temperature):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    write_image(tmp_path / "a.png")
    write_video(tmp_path / "a.mp4")
    parts = [{"type": kind, kind: str(tmp_path / name)} for kind, name in (("image", "a.png"), ("video", "a.mp4"))]
    chat = Chat("here", [{"role": "user", "content": [*parts, {"type": "text", "text": "Why?"}]}], seed=5)
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.reply = lambda body: parsed("So</think>3")
        list(ChatServer(server.url, "m", None, {"enable_thinking": True}, 9, temperature).stream(deque([(0, chat)]), 1))
        server.shutdown()
    question, probe = (ChatCompletionRequest(**body) for *_, body in server.requests)
    assert question.model_extra == probe.model_extra == {}
    assert (question.chat_template_kwargs, probe.return_prompt_text) == ({"enable_thinking": True}, True)
    sampling = question.to_sampling_params(question.max_tokens, OF_THE_MODEL)
    assert (sampling.temperature, sampling.top_p, sampling.min_p, sampling.repetition_penalty) == (temperature, 1, 0, 1)
    assert sampling.top_k <= 0


def test_an_export_is_a_model_to_vllm(tmp_path):
    for part in (make_model().config, make_tokenizer()):
        part.save_pretrained(tmp_path / "actor/huggingface")
    torch.save(make_model().state_dict(), tmp_path / "actor/model_world_size_1_rank_0.pt")
    export(tmp_path / "actor", tmp_path / "out", None, None, False)
    config = ModelConfig(str(tmp_path / "out"), dtype="float32")
    assert (config.architecture, config.dtype) == ("LlamaForCausalLM", torch.float32)
