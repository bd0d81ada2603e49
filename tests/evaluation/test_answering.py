"""`orarl eval --model`, with tiny models, and with a server of the test's own on 127.0.0.1."""

import base64
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pandas
import pytest
from PIL import Image

from orarl.cli.main import main
from orarl.inference.greedy import GreedyModel
from orarl.integrations.launch.local_run import read_json_lines
from tests.annotated import RECORDS, write_media, write_records
from tests.tiny_model import make_model, make_teacher, save_tiny_model
from tests.tiny_vision import save_model
from tests.verl_data import row

MODEL = "--model", "model", "--data", "sums.parquet", "--max-tokens", 5, "--batch-size", 2


@pytest.fixture(autouse=True)
def sums():
    pandas.DataFrame([row("math", f"{n} + 1?", str(n + 1), index=n) for n in range(5)]).to_parquet("sums.parquet")


@pytest.fixture
def media(capsys):
    write_media(Path())
    assert main(["data", "prepare", str(write_records(Path("all.jsonl"), RECORDS)), "--out", "all.parquet"]) == 0
    capsys.readouterr()
    return "all.parquet"


@pytest.fixture
def server(monkeypatch):
    """It boxes a 3, after the replies in `.first`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            listener.requests.append((self.path, self.headers["Authorization"], body))
            assert self.headers["OpenAI-Organization"] is None
            status = listener.first.pop(0) if listener.first else 200
            choice = {"message": {"content": r"\boxed{3}"}, "finish_reason": "stop"}
            self.send_response(status)
            self.send_header("Location", f"{listener.url}/elsewhere")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [choice]} if status == 200 else {"error": "no way"}).encode())

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("OPENAI_API_KEY", "for another server")
    monkeypatch.setenv("OPENAI_ORG_ID", "for another server")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        listener.requests, listener.first, listener.url = [], [], f"http://127.0.0.1:{listener.server_port}"
        threading.Thread(target=listener.serve_forever, args=(0.01,)).start()
        yield listener
        listener.shutdown()


def responses(path):
    return [line["response"] for line in read_json_lines(Path(path))]


def test_it_goes_on_after_an_interruption_and_new_weights_get_new_answers(evaluate, refused, monkeypatch):
    save_tiny_model(Path("model"), make_teacher())
    answer, asked = GreedyModel.answer, []

    def interrupted_once(self, chats):
        asked.append(len(chats))
        if len(asked) == 2:
            raise KeyboardInterrupt
        return answer(self, chats)

    monkeypatch.setattr(GreedyModel, "answer", interrupted_once)
    assert main(["eval", *map(str, MODEL)]) == 130
    assert evaluate(*MODEL) == evaluate(*MODEL)
    assert asked == [2, 2, 2, 1]
    [file] = Path("outputs/eval").iterdir()
    assert evaluate("--predictions", file) == evaluate(*MODEL, "--batch-size", 1, "--out", "alone.jsonl")
    assert responses(file) == responses("alone.jsonl")
    assert len(set(responses(file))) > 1

    save_tiny_model(Path("model"), make_model())
    assert "line 1 has another weights" in refused("eval", *MODEL, "--out", "alone.jsonl")
    evaluate(*MODEL)
    assert len(list(Path("outputs/eval").iterdir())) == 2


def test_images_and_videos_in_a_batch_get_the_answers_that_each_gets_alone(evaluate, refused, media):
    options = "--model", save_model(Path("model")), "--data", media, "--max-tokens", 6
    assert len(evaluate(*options, "--out", "together.jsonl")) == len(RECORDS)
    evaluate(*options, "--out", "alone.jsonl", "--batch-size", 1)
    assert responses("together.jsonl") == responses("alone.jsonl")
    assert len(set(responses("alone.jsonl"))) > 1
    assert "reads only text" in refused("eval", "--model", save_tiny_model(Path("text")), "--data", media)
    Path("1.png").unlink()
    assert "row 2: there is no file" in refused("eval", *options)


def test_a_server_is_asked_again_when_busy_and_gets_only_the_key_that_was_named(evaluate, refused, server, monkeypatch):
    command = *MODEL, "--batch-size", 1, "--server", server.url
    server.first = [503, 200, 400]
    assert "sums.parquet, row 2: " in (message := refused("eval", *command))
    assert "answered 400" in message
    assert "no way" in message
    monkeypatch.setenv("MINE", "secret")
    assert evaluate(*command, "--api-key-env", "MINE")["math"]["accuracy"] == 0.2
    assert [key for _, key, _ in server.requests] == [None] * 3 + ["Bearer secret"] * 4
    path, _, body = server.requests[-1]
    chat = [{"role": "user", "content": "4 + 1?"}]
    assert (path, body) == (
        "/v1/chat/completions",
        {"model": "model", "max_tokens": 5, "temperature": 0, "messages": chat},
    )
    assert not any(b"secret" in file.read_bytes() for file in Path("outputs/eval").iterdir())


@pytest.mark.parametrize("status", [307, 202], ids=["a redirect", "a success without an answer"])
def test_a_reply_without_an_answer_is_shown_and_not_followed(refused, server, status):
    server.first = [status]
    message = refused("eval", *MODEL, "--batch-size", 1, "--server", server.url)
    assert f"row 1: {server.url}/v1 answered {status}" in message
    assert "no way" in message
    assert len(server.requests) == 1


def test_a_server_gets_the_template_s_options(evaluate, server):
    evaluate(*MODEL, "--server", f"{server.url}/v1/chat/completions", "--chat-template-kwargs", '{"thinks": false}')
    path, _, body = server.requests[0]
    assert (path, body["chat_template_kwargs"]) == ("/v1/chat/completions", {"thinks": False})


def test_a_server_that_is_down_is_named(refused, server, monkeypatch):
    monkeypatch.setattr("orarl.inference.chat_server._RETRIES", 0)
    server.shutdown()
    server.server_close()
    assert f"Cannot reach {server.url}/v1 (ConnectError)" in refused("eval", *MODEL, "--server", server.url)


def test_a_server_gets_the_media_in_their_places(evaluate, server, media):
    evaluate("--model", "any", "--data", media, "--server", f"{server.url}/v1/", "--batch-size", 1)
    contents = [body["messages"][0]["content"] for *_, body in server.requests]
    assert [part["type"] for part in contents[5]] == ["image_url", "image_url", "text"]
    video, image = (base64.b64decode(c[0][c[0]["type"]]["url"].partition(",")[2]) for c in contents[:2])
    assert (video, Image.open(io.BytesIO(image)).format) == (Path("0.mp4").read_bytes(), "PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "model"], "Give either --predictions FILE, or --model MODEL and --data FILE"),
        ([*MODEL, "--server", "localhost:8000"], "must be a URL"),
        ([*MODEL, "--prompt-key", "question"], "row 1: its `question` does not list messages"),
        ([*MODEL, "--data", "mine.jsonl"], "no task is named 'mine'"),
        (["--model", "./absent", "--data", "sums.parquet"], "Cannot load the model ./absent"),
    ],
)
def test_a_wrong_command_says_why_before_any_answer(refused, arguments, message):
    write_records(Path("mine.jsonl"), [row("mine", "?", "a", index=0)])
    assert message in refused("eval", *arguments)
    assert not list(Path().rglob("*.partial"))
