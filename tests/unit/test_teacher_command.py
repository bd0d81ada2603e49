"""`orarl teacher generate`, with a tiny model."""

import json
import shlex

import pandas
import pytest
import torch
from filelock import FileLock

from orarl.cli.main import main
from orarl.config import read_settings
from orarl.samples.demonstrations import read_demonstrations
from orarl.toolkit.generate.local_model import LocalModel
from tests.conftest import ROOT
from tests.tiny_model import make_teacher, make_tokenizer, save_tiny_model
from tests.verl_config import verl_config
from tests.verl_data import row

QUESTIONS = ["Why?", "Count to three.", "=1+1", "a", "What is the capital of France?"]
COMMAND = ["teacher", "generate", "--teacher", "teacher", "--data", "train.parquet", "--out", "out/answers.jsonl"]
COMMAND += ["--max-tokens", "6", "--batch-size", "2"]


def greedy(question, stop=None):
    model, tokens, answer = make_teacher(), make_tokenizer().encode(f"<turn>{question}<end><turn>"), []
    while len(answer) < 6:
        if (token := model(torch.tensor([tokens + answer])).logits[0, -1].argmax().item()) in (stop, 1):
            break
        answer.append(token)
    return answer


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = make_teacher()
    stops = [1, greedy(QUESTIONS[0])[3]]
    model.generation_config.update(do_sample=True, repetition_penalty=5.0, eos_token_id=stops)
    save_tiny_model(tmp_path / "teacher", model)
    pandas.DataFrame([row("mine", text, "?", index=0) for text in QUESTIONS]).to_parquet("train.parquet")
    return tmp_path / "out/answers.jsonl"


def test_it_writes_each_prompt_s_greedy_answer_whatever_the_model_s_own_settings(out, capsys):
    assert main(COMMAND) == 0
    expected = [greedy(question, stop=greedy(QUESTIONS[0])[3]) for question in QUESTIONS]
    assert [(r.prompt[0]["content"], r.response, r.finished, r.origin) for r in read_demonstrations(out)] == [
        (question, make_tokenizer().decode(tokens), len(tokens) < 6, "teacher")
        for question, tokens in zip(QUESTIONS, expected, strict=True)
    ]
    printed = capsys.readouterr()
    assert f"cut off {sum(len(tokens) == 6 for tokens in expected)} of them" in printed.out
    assert "5/5" in printed.err
    assert list(out.parent.iterdir()) == [out]


def test_it_goes_on_after_an_interruption_that_tore_a_line(out, monkeypatch):
    answer, asked = LocalModel.answer, []

    def interrupted_once(self, prompts):
        asked.append(len(prompts))
        if len(asked) == 2:
            raise KeyboardInterrupt
        return answer(self, prompts)

    monkeypatch.setattr(LocalModel, "answer", interrupted_once)
    assert (main(COMMAND), out.exists()) == (130, False)
    with out.with_name("answers.jsonl.partial").open("ab") as file:
        file.write(b'{"prompt": "caf\xc3')
    assert [main(COMMAND), main(COMMAND)] == [0, 0]
    assert asked == [2, 2, 2, 1]
    assert main([*COMMAND, "--out", "unbroken.jsonl"]) == 0
    assert out.read_bytes() == (out.parents[1] / "unbroken.jsonl").read_bytes()


def test_it_goes_on_with_a_partial_file_that_the_release_wrote(out):
    release = ROOT / "tests/release"
    first, *others = (release / "stored/demonstrations.jsonl").read_bytes().splitlines(keepends=True)
    out.parent.mkdir()
    out.with_name("answers.jsonl.partial").write_bytes(first + others[0][:20])
    assert main([*COMMAND, "--data", str(release / "inputs/prompts.jsonl")]) == 0
    lines = out.read_bytes().splitlines(keepends=True)
    assert lines[0] == first
    assert [list(json.loads(line)) for line in lines[1:]] == [list(json.loads(line)) for line in others]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--max-tokens", "7"], "line 1 has another max_tokens"),
        (["--data", "other.jsonl"], "line 1 has another prompt"),
        (["--data", "train.parquet", "other.jsonl"], "answers only some of these prompts"),
        (["--data", "other.jsonl", "--out", "other.jsonl"], "line 1 is not an answer"),
        (["--prompt-key", "question"], "train.parquet, row 1: it has no `question`"),
        (["--out", "new.jsonl", "--max-tokens", "9999"], "row 1: its 7 tokens and --max-tokens 9999 exceed"),
        (["--out", "new.jsonl", "--teacher", "./absent"], "Cannot load the teacher ./absent"),
        (["--out", "train.parquet"], "would replace the input"),
        (["--out", "answers.csv"], "must end in .jsonl"),
        (["--samples", "2"], "--samples is for solutions that become oracles"),
    ],
)
def test_a_wrong_command_says_why_and_changes_no_file(out, tmp_path, capsys, arguments, message):
    (tmp_path / "other.jsonl").write_text(json.dumps({"prompt": "Another?"}))
    main(COMMAND)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    assert main([*COMMAND, *arguments]) == 1
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_two_commands_do_not_write_one_file(out, capsys):
    with FileLock(f"{out}.lock"):
        assert main(COMMAND) == 1
    assert "Another command is writing" in capsys.readouterr().err


def test_a_base_model_gets_a_chat_template_from_a_file(out, tmp_path, capsys):
    assert main(COMMAND) == 0
    (tmp_path / "teacher/chat_template.jinja").rename("mine.jinja")
    assert main([*COMMAND, "--out", "base.jsonl"]) == 1
    assert "--chat-template FILE.jinja" in capsys.readouterr().err
    assert main([*COMMAND, "--out", "base.jsonl", "--chat-template", "mine.jinja"]) == 0
    given, own = ([line.response for line in read_demonstrations(path)] for path in (tmp_path / "base.jsonl", out))
    assert given == own


def test_the_printed_overrides_train_on_a_file_of_any_name(out, capsys):
    name = "it's (1), \u00e9 = ${x}.jsonl"
    assert main([*COMMAND, "--out", name]) == 0
    overrides = shlex.split(capsys.readouterr().out.partition("verl command: ")[2])
    offline = read_settings(verl_config(*overrides).algorithm.orarl).objective.offline
    assert (str(offline.path), offline.weight > 0) == (name, True)
