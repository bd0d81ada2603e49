"""`orarl doctor` and `orarl data check` agree on real chat templates, and each fix that they suggest works as typed."""

import json
import os
import re
import shlex
from pathlib import Path
from unittest import mock

import pytest

from orarl.cli.main import main
from tests.chat_templates import make_family
from tests.e2e.launching import write_inputs
from tests.verl_config import launch_arguments
from tests.verl_data import row

FILES = "actor_rollout_ref.model.path=model", "data.train_files=train.parquet", "data.val_files=val.parquet"
RUN = (*launch_arguments("gsm8k"), *FILES, "data.train_batch_size=2", "data.shuffle=false")
TASKS, OWN = "+orarl=tasks", "reward.custom_reward_function.path=reward.py"
USABLE = "Oracles: 2 of all 2 are usable, with a mean score of"
ALWAYS = "++algorithm.orarl.oracle.bare=always"


@pytest.fixture
def start(tmp_path, monkeypatch, capsys):
    """Write a run's inputs, and return a function that runs a command of ours and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)

    def run(*arguments):
        main(list(arguments))
        return "".join(capsys.readouterr())

    def write(family, source="video_qa", reward="solution_str == ground_truth", **columns):
        rows = [row(source, f"Which {number}?", "B", index=number, **columns) for number in range(2)]
        write_inputs(tmp_path, rows)
        for part in make_family(family):
            part.save_pretrained(tmp_path / "model")
        code = f"def compute_score(solution_str, ground_truth, **_):\n    return float({reward})\n"
        (tmp_path / "reward.py").write_text(code)
        return run

    with mock.patch.dict(os.environ):
        yield write


def suggested(message, key):
    """Return the override as the message spells it, with its value if the message gives one."""
    [override] = set(re.findall(rf"\+\+[\w.]*{re.escape(key)}(?:=[\w.]*\w)?", message))
    return override


@pytest.mark.parametrize("thinks", [True, False])
@pytest.mark.parametrize("family", ["Qwen3", "Qwen3.5", "GLM-4.5", "gpt-oss"])
def test_both_count_the_same_tokens_and_show_the_same_oracle(start, family, thinks):
    run = start(family, oracle="<think>It has legs.</think><answer>B</answer>")
    switch = f"++data.apply_chat_template_kwargs.enable_thinking={thinks}"
    check = "data", "check", "train.parquet", "--tokenizer", "model"
    check += "--chat-template-kwargs", json.dumps({"enable_thinking": thinks})
    assert USABLE in run("doctor", *RUN, TASKS, switch)
    assert main(list(check)) == 0
    printed = (
        run("doctor", *RUN, TASKS, switch, "data.max_response_length=9"),
        run(*check, "--max-response-length", "9"),
    )
    of_doctor, of_check = (re.findall(r"the oracle .*? takes \d+ tokens", text)[0] for text in printed)
    assert of_doctor == of_check


def test_each_way_out_of_a_withheld_answer(start):
    run = start("Qwen3.5", solution="It has legs.")
    message = run("doctor", *RUN, TASKS)
    assert "none of all 2 will train" in message
    for fix in (suggested(message, key) for key in ("enable_thinking", "oracle.bare", "oracle.key")):
        assert f"{USABLE} 1." in run("doctor", *RUN, TASKS, fix), fix

    check = "data", "check", "train.parquet", "--tokenizer", "model"
    flag = re.search(r"--chat-template-kwargs '.*?'", " ".join(run(*check).split()))[0]
    assert "2 training oracles are bare answers that will train" in run(*check, *shlex.split(flag))

    template = Path("model/chat_template.jinja")  # EasyR1 gives the tokenizer the file that its setting names.
    template.write_text(re.search(r"\{%.*?%\}", message)[0] + template.read_text())
    assert "2 training oracles are bare answers that will train" in run(*check)


@pytest.mark.parametrize("source", ["video_qa", "math", "lighteval/MATH"])
def test_a_solution_in_the_suggested_column_gives_an_oracle(start, source):
    reward = [] if "/" in source else [TASKS]
    message = start("R1-Distill", source)("doctor", *RUN, *reward)
    assert "enable_thinking" not in message  # This template has no such switch.
    run = start("R1-Distill", source, solution="It has legs.")
    assert f"{USABLE} 1." in run("doctor", *RUN, *reward, suggested(message, "oracle.key"))


def test_each_way_out_of_a_reward_function_that_cannot_read_a_think_block(start):
    run = start("Qwen3.5", "mine")
    message = run("doctor", *RUN, OWN, ALWAYS)
    assert "the reward function must judge what follows </think>" in message
    assert USABLE in run("doctor", *RUN, OWN, suggested(message, "enable_thinking"))
    assert "are withheld because" in run("doctor", *RUN, OWN, suggested(message, "oracle.bare"))
    run = start("Qwen3.5", "mine", "solution_str.split('</think>')[-1].strip() == ground_truth")
    assert USABLE in run("doctor", *RUN, OWN, ALWAYS)


def test_each_way_out_of_an_oracle_in_the_wrong_format_or_too_long(start):
    wants_brackets = "solution_str == f'[{ground_truth}]'"
    run = start("Qwen2.5", "mine", wants_brackets, written="[B]")
    message = run("doctor", *RUN, OWN)
    key, template = suggested(message, "oracle.key"), suggested(message, "oracle.template")
    for fix in (f"{key}=extra_info.written", f'{template}="[{{answer}}]"'):
        assert f"{USABLE} 1." in run("doctor", *RUN, OWN, fix), fix
    assert f"{USABLE} 0." in run("doctor", *RUN, OWN, suggested(message, "reward_range") + "=[-1,0]")
    assert "put the response in extra_info.oracle" in message
    check = "data", "check", "train.parquet", "--reward", "reward.py"
    assert {"--oracle-template", "--full-score"} <= set(re.findall(r"--[a-z-]+", run(*check)))
    assert [main([*check, *fix]) for fix in ([], ["--oracle-template", "[{answer}]"], ["--full-score", "0"])] == [
        1,
        0,
        0,
    ]

    run = start("Qwen2.5", "mine", wants_brackets, oracle="[B]")
    assert "Raise data.max_response_length" in run("doctor", *RUN, OWN, "data.max_response_length=3")
    assert USABLE in run("doctor", *RUN, OWN, "data.max_response_length=4")
