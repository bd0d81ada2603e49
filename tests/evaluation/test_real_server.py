"""`orarl eval --server` and `orarl teacher generate` against `transformers serve`, on 127.0.0.1."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pandas
import pytest

from orarl.cli.demo import fetch_model
from orarl.cli.main import main
from orarl.integrations.launch.local_run import read_json_lines
from tests.tiny_model import make_teacher, save_tiny_model
from tests.verl_data import row


@pytest.fixture(scope="module", params=["tiny", pytest.param("SmolLM2", marks=pytest.mark.slow)])
def served(request, tmp_path_factory):
    """The model's folder and the server's URL. The tiny model's own settings would change its greedy answers."""
    folder = tmp_path_factory.mktemp("served")
    if request.param == "tiny":
        (model := make_teacher()).generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0)
        path = str(save_tiny_model(folder / "model", model))
    else:
        path = str(fetch_model("HuggingFaceTB/SmolLM2-135M-Instruct"))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", path, "--device", "cpu", "--dtype", "float32"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    with (folder / "log").open("w") as log, subprocess.Popen(command, env=offline, stdout=log, stderr=log) as process:
        try:
            while "Uvicorn running" not in (folder / "log").read_text():
                assert process.poll() is None, (folder / "log").read_text()
                time.sleep(0.2)
            yield path, f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture(autouse=True)
def sums(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    pandas.DataFrame([row("math", f"What is {n} + 1?", str(n + 1), index=n) for n in range(3)]).to_parquet(
        "sums.parquet"
    )


def answers(path):
    return [(line["response"], line["finished"]) for line in read_json_lines(Path(path))]


def test_a_server_and_a_local_model_give_the_same_answers(served, evaluate):
    path, url = served
    options = "--data", "sums.parquet", "--max-tokens", "24"
    local = evaluate("--model", path, *options, "--out", "local.jsonl")
    assert evaluate("--model", path, *options, "--server", url, "--out", "served.jsonl") == local
    assert answers("served.jsonl") == answers("local.jsonl")
    assert main(["teacher", "generate", "--teacher", path, *options, "--server", url, "--out", "shown.jsonl"]) == 0
    assert answers("shown.jsonl") == answers("local.jsonl")


def test_a_server_s_samples_differ_whatever_its_model_s_own_top_k(served, evaluate):
    path, url = served
    options = "--data", "sums.parquet", "--max-tokens", "8", "--samples", "3", "--out", "out.jsonl"
    assert "pass@3" in evaluate("--model", path, "--server", url, *options)["math"]
    assert len(set(answers("out.jsonl"))) > 3
