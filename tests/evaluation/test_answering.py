"""`orarl eval --model`, with tiny models, and with a server of the test's own on 127.0.0.1."""

import base64
import io
from collections import Counter
from pathlib import Path

import pandas
import pytest
from PIL import Image

from orarl.cli.main import main
from orarl.integrations.launch.local_run import read_json_lines
from orarl.toolkit.generate.local_model import LocalModel
from tests.annotated import RECORDS, write_records
from tests.evaluation.serving import parsed, said, save_student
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
    scores = evaluate(*MODEL)
    assert asked == [2, 2, 2, 1]
    [file] = Path("outputs/eval").iterdir()
    assert evaluate("--predictions", file) == scores == evaluate(*MODEL, "--batch-size", 1, "--out", "alone.jsonl")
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
    server.first = [503, 200, 401]
    assert "sums.parquet, row 2: " in (message := refused("eval", *command))
    assert "answered 401" in message
    assert "no way" in message
    monkeypatch.setenv("MINE", "secret")
    assert evaluate(*command, "--api-key-env", "MINE")["math"]["accuracy"] == 0.2
    assert [key for _, key, _ in server.requests] == [None] * 3 + ["Bearer secret"] * 4
    path, _, body = server.requests[-1]
    chat = [{"role": "user", "content": "4 + 1?"}]
    plain = {"top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
    assert path == "/v1/chat/completions"
    assert body == {"model": "model", "max_tokens": 5, "temperature": 0, "messages": chat, **plain}
    assert "another server" not in "".join(server.headers)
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
    monkeypatch.setattr("orarl.toolkit.generate.chat_server._RETRIES", 0)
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


def test_a_finished_command_asks_again_and_keeps_the_earlier_answers(evaluate, server):
    command = *MODEL, "--server", server.url
    assert evaluate(*command)["math"]["accuracy"] == 0.2
    server.reply = lambda body: said("No idea.")
    assert evaluate(*command)["math"]["accuracy"] == 0
    [earlier] = Path("outputs/eval/previous-1").iterdir()
    assert evaluate("--predictions", earlier)["math"]["accuracy"] == 0.2


def test_an_interrupted_command_does_not_go_on_with_other_weights(refused, server):
    command = "eval", *MODEL, "--server", server.url, "--batch-size", 1
    server.first, server.root = [200, 404], "/models/old"
    refused(*command)
    server.root = "/models/new"
    assert "line 1 has another served_weights" in refused(*command)


@pytest.mark.parametrize("failed", [said("\\boxed{1}", "abort"), said("1", "error"), said(None), said(" ", "length")])
def test_a_reply_that_is_no_answer_is_asked_for_again_and_never_stored(evaluate, server, capsys, failed):
    replies = {"0 + 1?": [failed] * 5, "2 + 1?": [failed] * 4}
    server.reply = lambda body: (replies.get(body["messages"][0]["content"]) or [said(r"\boxed{3}")]).pop()
    command = *MODEL, "--server", server.url, "--out", "out.jsonl"
    assert main(["eval", *map(str, command)]) == 1
    printed = capsys.readouterr()
    assert "1 prompt(s) got no answer" in printed.err
    assert "row 1: the last of 5 replies" in printed.err
    assert (responses("out.jsonl.partial"), Path("out.jsonl").exists()) == ([r"\boxed{3}"] * 4, False)
    server.requests.clear()
    assert evaluate(*command)["math"]["accuracy"] == 0.2
    assert len(server.requests) == 1
    assert [line["ground_truth"] for line in read_json_lines(Path("out.jsonl"))] == list("12345")


def test_demonstrations_are_written_without_the_prompts_that_got_no_answer(server, capsys):
    server.reply = lambda body: said("Half", "abort") if body["messages"][0]["content"] == "1 + 1?" else said("Yes.")
    command = ["teacher", "generate", "--teacher", "model", "--data", "sums.parquet", "--server", server.url]
    assert main([*command, "--out", "out.jsonl"]) == 1
    assert "1 prompt(s) got no answer" in capsys.readouterr().err
    assert responses("out.jsonl") == ["Yes."] * 4
    server.reply = lambda body: said("Two.")
    assert main([*command, "--out", "out.jsonl"]) == 0
    assert responses("out.jsonl") == ["Yes.", "Two.", "Yes.", "Yes.", "Yes."]


def test_a_server_that_knows_only_openai_s_fields_is_asked_with_those(evaluate, server, caplog):
    server.error = "Unrecognized request arguments: top_k, generation_config"
    server.reply = lambda body: 400 if body.keys() & {"top_k", "generation_config"} else said(r"\boxed{3}")
    assert evaluate(*MODEL, "--server", server.url)["math"]["accuracy"] == 0.2
    assert "keeps its own top_k and repetition penalty" in caplog.text


@pytest.mark.parametrize(
    ("key", "login", "message"),
    [
        ("hush/hush", "", "answered 401"),
        ("hush\u2013hush", "", "character that HTTP cannot send"),
        ("hush\nhush", "", "character that HTTP cannot send"),
        ("", "me:hush%2Fhush@", "answered 401"),
        ("", "me:hush/hush@ ", "must be a URL"),
        ("hush", "me:hush@", "has a login, and a key is named too"),
    ],
)
def test_no_secret_reaches_a_message(refused, server, monkeypatch, key, login, message):
    monkeypatch.setenv("MINE", key)
    server.reply, server.error = lambda body: 401, "The key hush/hush is wrong."
    flags = "--server", server.url.replace("//", f"//{login}"), *(("--api-key-env", "MINE") if key else ())
    printed = refused("eval", *MODEL, *flags)
    assert message in printed
    assert "hush" not in printed
    sent = f"Bearer {key}" if key else f"Basic {base64.b64encode(b'me:hush/hush').decode()}"
    assert {authorization for _, authorization, _ in server.requests} <= {sent}


def test_several_samples_give_pass_and_mean_at_k_and_the_reward_s_further_keys(evaluate, server):
    Path("reward.py").write_text(
        "def compute_score(solution_str, ground_truth, **_):\n"
        "    return {'score': 0.25, 'acc': solution_str == ground_truth, 'pred': solution_str}"
    )
    pandas.DataFrame([row("mine", str(n), "yes", index=n) for n in (0, 1, 4, 0)]).to_parquet("sums.parquet")
    seen = Counter()

    def reply(body):
        """A prompt says how many of its responses are right."""
        seen[prompt := body["messages"][0]["content"]] += 1
        return said("yes" if seen[prompt] <= int(prompt) else "no")

    server.reply = reply
    flags = "--server", server.url, "--batch-size", 1, "--samples", 4, "--out", "out.jsonl"
    scores = evaluate(*MODEL, *flags, "--reward", "reward.py")["mine"]
    assert [scores[name] for name in ("reward", "acc", "mean@4", "pass@4")] == [0.25, 5 / 16, 5 / 16, 0.5]
    assert (scores["pass@4_low"], scores["pass@4_high"]) == pytest.approx((0.0676, 0.9324), abs=1e-4)  # of 4 prompts
    assert len({body["seed"] for *_, body in server.requests}) == 16
    assert evaluate("--predictions", "out.jsonl", "--reward", "reward.py")["mine"] == scores
