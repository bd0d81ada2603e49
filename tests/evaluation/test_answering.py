"""`orarl eval --model`, with tiny models, and with a server of the test's own on 127.0.0.1."""

import base64
import io
from pathlib import Path

import pandas
import pytest
from PIL import Image

from orarl.cli.main import main
from orarl.inference.local_model import LocalModel
from orarl.integrations.launch.local_run import read_json_lines
from tests.annotated import RECORDS, write_records
from tests.evaluation.serving import parsed, save_student
from tests.tiny_model import make_model, make_teacher, save_tiny_model
from tests.tiny_vision import save_model
from tests.verl_data import row

MODEL = "--model", "model", "--data", "sums.parquet", "--max-tokens", 5, "--batch-size", 2


@pytest.fixture(autouse=True)
def sums():
    pandas.DataFrame([row("math", f"{n} + 1?", str(n + 1), index=n) for n in range(5)]).to_parquet("sums.parquet")


def responses(path):
    return [line["response"] for line in read_json_lines(Path(path))]


def test_it_goes_on_after_an_interruption_and_new_weights_get_new_answers(evaluate, refused, monkeypatch):
    save_tiny_model(Path("model"), make_teacher())
    answer, asked = LocalModel.answer, []

    def interrupted_once(self, chats):
        asked.append(len(chats))
        if len(asked) == 2:
            raise KeyboardInterrupt
        return answer(self, chats)

    monkeypatch.setattr(LocalModel, "answer", interrupted_once)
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
        ([*MODEL, "--tokenizer", "model"], "--tokenizer describes the model behind --server"),
        ([*MODEL, "--prompt-key", "question"], "row 1: its `question` does not list messages"),
        ([*MODEL, "--data", "mine.jsonl"], "no task is named 'mine'"),
        (["--model", "./absent", "--data", "sums.parquet"], "Cannot load the model ./absent"),
    ],
)
def test_a_wrong_command_says_why_before_any_answer(refused, arguments, message):
    write_records(Path("mine.jsonl"), [row("mine", "?", "a", index=0)])
    assert message in refused("eval", *arguments)
    assert not list(Path().rglob("*.partial"))


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize(("prompt_end", "opening"), [("", "<think>"), ("<think>\n", "")], ids=["model", "template"])
def test_the_reasoning_that_a_server_returns_apart_is_put_back(evaluate, server, field, prompt_end, opening):
    written = [f"{opening}\n0 + 1\n</think>\n\n\\boxed{{1}}", f"{opening}It is \\boxed{{2}}, but wait"]
    server.prompt_text = f"<turn>?<end><turn>{prompt_end}"
    first, others = parsed(written[0], field=field), parsed(written[1], "length", field)
    server.reply = lambda body: first if body["messages"][0]["content"] == "0 + 1?" else others
    assert evaluate(*MODEL, "--server", server.url, "--out", "out.jsonl")["math"]["accuracy"] == 0.2
    assert evaluate("--predictions", "out.jsonl")["math"]["accuracy"] == 0.2  # Unfinished reasoning earns nothing.
    assert responses("out.jsonl") == [written[0], *[written[1]] * 4]
    assert [line["finished"] for line in read_json_lines(Path("out.jsonl"))] == [True, False, False, False, False]
    assert [body["max_tokens"] for *_, body in server.requests if "return_prompt_text" in body] == [1]


@pytest.mark.parametrize("statuses", [[], [200, 400]], ids=["ignores the question", "refuses it"])
def test_a_server_that_hides_its_template_gets_a_warning_or_a_tokenizer(evaluate, refused, server, caplog, statuses):
    server.reply = lambda body: parsed("1 + 2</think>3")
    server.first = statuses
    command = *MODEL, "--server", server.url, "--batch-size", 1
    evaluate(*command, "--out", "guessed.jsonl")
    assert set(responses("guessed.jsonl")) == {"<think>1 + 2</think>3"}
    assert caplog.text.count("name the model with --tokenizer") == 1

    command = *command, "--tokenizer", save_student("<think>\n")
    evaluate(*command, "--out", "told.jsonl")
    assert set(responses("told.jsonl")) == {"1 + 2</think>3"}
    assert len(server.requests) == 5 + 1 + 5
    assert "has another think_block" in refused("eval", *command, "--out", "guessed.jsonl")


@pytest.mark.parametrize(
    "message",
    [
        {"content": "<think>a</think>3", "reasoning": "a"},
        {"content": "<think>a</think>3", "reasoning": None, "reasoning_content": ""},
        {"content": "3", "reasoning": "a", "reasoning_content": "a"},
    ],
)
def test_no_reasoning_is_put_back_twice(evaluate, server, message):
    server.reply = lambda body: {"message": message, "finish_reason": "stop"}
    evaluate(*MODEL, "--server", server.url, "--out", "out.jsonl")
    assert set(responses("out.jsonl")) == {"<think>a</think>3"}


def test_a_server_s_answers_from_before_the_reasoning_was_kept_are_used_and_named(evaluate, server):
    command = *MODEL, "--server", server.url, "--out", "out.jsonl"
    evaluate(*command)
    assert "earlier version" not in evaluate.notes
    lines = read_json_lines(Path("out.jsonl"))[:2]
    Path("out.jsonl").unlink()
    earlier = [{name: value for name, value in line.items() if name != "with_reasoning"} for line in lines]
    write_records(Path("out.jsonl.partial"), earlier)
    evaluate(*command)
    assert len(server.requests) == 5 + 3
    assert "An earlier version of orarl stored 2 of them" in evaluate.notes
