"""`orarl doctor`, on a model folder that has no weights."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import ray

from orarl.cli.main import main
from tests.e2e.launching import CUSTOM_REWARD, KEEP_BARE, write_inputs
from tests.tiny_model import make_teacher, make_tokenizer, save_tiny_model
from tests.tiny_vision import save_model, write_video
from tests.verl_config import launch_arguments
from tests.verl_data import STOCK_ROWS, row

FILES = "actor_rollout_ref.model.path=model", "data.train_files=train.parquet", "data.val_files=val.parquet"
SMALL = (*FILES, "data.train_batch_size=2", "data.shuffle=false")
RUN = (*launch_arguments("gsm8k"), *SMALL)


def samples(*oracles):
    return [row("mine", "?", "a", index=index, split="train", oracle=oracle) for index, oracle in enumerate(oracles)]


@pytest.fixture(autouse=True)
def _keep_the_environment():
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    for name in ("PROBE_DIR", "HF_DATASETS_CACHE"):
        monkeypatch.setenv(name, str(tmp_path))

    def write_without_weights(rows):
        write_inputs(tmp_path, rows)
        (tmp_path / "model/model.safetensors").unlink()

    return write_without_weights


@pytest.fixture
def doctor(write, capsys):
    def run(rows, *arguments):
        write(rows)
        status = main(["doctor", *arguments])
        assert not ray.is_initialized()
        return status, capsys.readouterr().out

    return run


def test_the_command_checks_a_cpu_run_and_leaves_nothing_behind(write, tmp_path):
    write([sample for sample, _ in STOCK_ROWS])
    overrides = (
        "+orarl=cpu",
        "trainer.n_gpus_per_node=2",
        "data.train_batch_size=3",
        "++algorithm.orarl.keep_negative=1",
        KEEP_BARE,
    )
    command = [Path(sys.executable).with_name("orarl"), "doctor", "actor_rollout_ref.rollout.n=3", *RUN, *overrides]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert [line.split()[0] for line in result.stdout.splitlines()] == ["ok"] * 8
    assert "1 update(s) of 9 rows on 2 rank(s).\nok    Fast paths: skip_old_pass is on;" in result.stdout
    assert "4 of all 4 are usable, with a mean score of 1." in result.stdout
    assert not (tmp_path / "outputs").exists()


def test_without_a_run_it_checks_the_installation(capsys):
    assert main(["doctor"]) == 0
    assert [line.split()[:2] for line in capsys.readouterr().out.splitlines()] == [
        ["ok", "Versions:"],
        ["ok", "Plugin:"],
        ["warn", "No"],
    ]


@pytest.mark.parametrize("manager", ["naive", "dapo", "remote"])
def test_a_few_bad_oracles_are_named_and_pass(doctor, manager):
    rows = samples("=a", "=a", "wrong", "x" * 1024, "raise", "weak", "=a")
    status, report = doctor(rows, *RUN, CUSTOM_REWARD, f"reward.reward_manager.name={manager}")
    assert status == 0, report
    assert "3 of the groups will train without an oracle (2 rejected, 1 too long)" in report
    for text in ("index 2", "takes 1025 tokens", "could not be scored", "The lowest: [mine, index 5"):
        assert text in report


def test_it_says_when_it_has_not_read_everything(doctor):
    rows = samples("=a", "=a", "wrong", "wrong", "wrong")
    status, report = doctor(rows, *RUN, CUSTOM_REWARD, "--samples", "2")
    assert (status, "2 of the first 2 (--samples all checks 5)" in report) == (0, True)
    status, report = doctor(rows, "--samples=all", *RUN, CUSTOM_REWARD)
    assert (status, "3 of the first 5 oracles are unusable" in report) == (1, True)


def test_a_row_that_verl_cannot_read_is_named(doctor):
    rows = samples("=a", "=a", "=a")
    rows[2]["prompt"] = None
    status, report = doctor(rows, *RUN, CUSTOM_REWARD)
    assert (status, "cannot read row 3 of the training data" in report) == (1, True)


def test_it_warns_of_withheld_bare_answers_with_their_number_the_reason_and_the_remedy(doctor):
    status, report = doctor([sample for sample, _ in STOCK_ROWS], *RUN)
    assert (status, "1 of all 4 are usable" in report) == (0, True)
    [warning] = [line for line in report.splitlines() if line.startswith("warn") and "vllm" not in line]
    assert "1 of 1 oracles of math_dapo are bare answers, and are withheld because this is maths data" in warning
    assert "orarl teacher generate" in warning
    status, report = doctor([row("math_dapo", "?", "34", index=0)] * 2, *RUN)
    assert (status, "warn  Oracles: none of all 2 will train." in report) == (0, True)


def test_it_says_that_the_run_will_watch_other_bare_answers(doctor):
    report = doctor(samples("=a", "=a"), *RUN, CUSTOM_REWARD, "+orarl=auto", "actor_rollout_ref.rollout.n=8")[1]
    assert "2 of the usable oracles are bare answers. The run will withhold" in report
    assert "gets more, within a mean of 8 rollouts" in report


def test_the_user_s_reward_range_replaces_that_of_verl_s_reward_function(doctor):
    rows = [row("math_dapo", "?", "34", oracle=text) for text in ("2 * 17\nAnswer: 34", "0 * 17\nAnswer: 0")]
    assert "1 of all 2 are usable" in doctor(rows, *RUN)[1]
    report = doctor(rows, *RUN, "++algorithm.orarl.reward_range=[-2,0]")[1]
    assert "2 of all 2 are usable" in report
    assert "1 oracle(s) score above" in report


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("algorithm.adv_estimator=grpo", "Add algorithm.adv_estimator=orarl"),
        ("++algorithm.orarl.prun=false", "Did you mean prune?"),
        ("trainer.nnode=2", "trainer.nnode"),
        ("+orarl=papr", "Could not find 'orarl/papr'"),
        ("critic.enable=true", "critic.enable=True is not supported"),
        ("actor_rollout_ref.actor.loss_agg_mode=mean", "Invalid loss_agg_mode"),
        ("data.train_batch_size=4", "data.train_batch_size=4 exceeds the 3 training samples"),
        ("data.val_files=missing.parquet", "cannot read data.val_files=missing.parquet"),
        ("actor_rollout_ref.model.path=./missing", "./missing"),
        ("reward.custom_reward_function.name=missing", "missing"),
        ("++algorithm.orarl.oracle.key=extra_info.oracel", "Did you mean extra_info.oracle?"),
        ("data.max_response_length=2", "2 of the first step's 2 oracles are unusable"),
    ],
)
def test_a_wrong_command_fails_with_its_cause(doctor, override, message):
    status, report = doctor(samples("=a", "=a", "=a"), *RUN, CUSTOM_REWARD, override)
    assert status == 1
    assert message in report.partition("FAIL")[2]


@pytest.mark.parametrize(
    ("teacher", "overrides", "status", "message"),
    [
        ({}, [], 0, "Teacher: teacher has the student's tokens, and serves opd.weight=1"),
        ({}, ["++algorithm.orarl.opd.weight=0"], 0, "Teacher: not loaded"),
        ({}, ["++algorithm.orarl.offline={path:a.csv,warmup_steps:2}"], 0, "2 at a time train in 2 warm-up step(s)."),
        ({}, ["++algorithm.orarl.offline.path=a.csv"], 0, "none trains, as no weight is above 0"),
        (
            {},
            ["++algorithm.orarl.teacher.template='{prompt} {annotation}'"],
            1,
            "2 of the first 2 samples have no annot",
        ),
        ({}, ["data.max_prompt_length=2048"], 1, "The teacher reads 2048 tokens"),
        ({}, ["algorithm.orarl.teacher.path=./absent"], 1, "Cannot read a model and its tokenizer from"),
        ({"characters": "10"}, ["++algorithm.orarl.anchor.weight=1"], 1, "id 4 is '0' to the student and '1' to the"),
    ],
)
def test_the_teacher_and_the_demonstrations_are_checked_without_weights(doctor, teacher, overrides, status, message):
    save_tiny_model("teacher", make_teacher(), make_tokenizer(**teacher))
    Path("teacher/model.safetensors").unlink()
    Path("a.csv").write_text("prompt,response\n?,a\n")
    command = *launch_arguments("opd"), *SMALL, "algorithm.orarl.teacher.path=teacher", *overrides
    found, report = doctor([{"prompt": [{"role": "user", "content": "?"}]}] * 2, *command)
    assert (found, message in report) == (status, True), report


WRAPPER = """
async def compute_score(data_source, solution_str, ground_truth, extra_info, bonus):
    import orarl
    return bonus * len(extra_info["raw_prompt"]) * orarl.compute_score(data_source, solution_str, ground_truth)["score"]
"""


def test_the_writer_is_chosen_through_the_run_s_own_reward_manager(doctor):
    Path("wrapper.py").write_text(WRAPPER)
    reward = "reward.custom_reward_function.path=wrapper.py", "+reward.custom_reward_function.reward_kwargs.bonus=0.5"
    status, report = doctor([row("video_qa", "?", truth, index=0) for truth in "AB"], *RUN, *reward)
    assert status == 0, report
    assert report.count("The oracles of video_qa are written by orarl's task video_qa") == 1
    assert "2 of all 2 are usable, with a mean score of 0.5" in report


def test_the_shuffle_does_not_choose_the_writer(doctor):
    """The first sample in the file prefers the plain text, and all others would prefer our task's."""
    Path("mixed.py").write_text(
        "def compute_score(solution_str, ground_truth, **_):\n"
        "    return 0.5 + 0.5 * (('<' in solution_str) == (ground_truth == 'B'))"
    )
    rows = [row("video_qa", "?", truth, index=0) for truth in "A" + "B" * 30]
    report = doctor(rows, *RUN, "reward.custom_reward_function.path=mixed.py", "data.shuffle=true", "data.seed=1")[1]
    assert "The oracles of video_qa are written without orarl's tasks" in report


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("def compute_score(**_): return float('nan')", "returned nan, and a score must be a finite number"),
        (
            "def compute_score(**_): __import__('time').sleep(600)",
            "3 times in a row, the reward function gave no score",
        ),
        ("def compute_score(response, answer): return 1", "Define it as: def compute_score(data_source, solution_str,"),
        ("def compute_score(**_): return 10", "++algorithm.orarl.reward_range=[0,10]"),
    ],
)
def test_a_function_that_can_score_no_oracle_rightly_stops_the_run(doctor, function, message):
    Path("mine.py").write_text(function)
    overrides = "reward.custom_reward_function.path=mine.py", "++algorithm.orarl.time.reward_timeout=1"
    status, report = doctor(samples("=a", "=a"), *RUN, *overrides)
    assert (status, message in report) == (1, True), report


@pytest.mark.parametrize(("gpus", "status", "verdict"), [(0, 0, "warn"), (8, 1, "FAIL")])
def test_it_names_the_gpu_packages_that_this_machine_lacks(doctor, monkeypatch, gpus, status, verdict):
    monkeypatch.setattr("orarl.integrations.verl_plugin.startup.doctor.find_spec", lambda _: None)
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    command = samples("=a", "=a"), *RUN, CUSTOM_REWARD, KEEP_BARE, "actor_rollout_ref.model.lora_rank=8"
    found, report = doctor(*command)
    assert (found, f"{verdict}  The command needs vllm and flash_attn," in report) == (status, True)
    assert "pip install 'verl[vllm]==0.9.1' && pip install --no-build-isolation flash-attn" in report
    assert "needs vllm, " in doctor(*command, "+actor_rollout_ref.model.override_config.attn_implementation=sdpa")[1]
    monkeypatch.setenv("RAY_ADDRESS", "http://head:8265")
    found, report = doctor(*command)
    assert (found, "vllm" in report) == (0, False)


def test_a_video_under_sglang_is_refused(doctor, tmp_path):
    save_model(tmp_path / "seeing")
    videos = {"videos": [{"video": str(write_video(tmp_path / "a.mp4"))}]}
    rows = [row("mine", "<video>?", "a", index=index, oracle="=a") | videos for index in range(2)]
    overrides = "actor_rollout_ref.model.path=seeing", "actor_rollout_ref.rollout.name=sglang"
    status, report = doctor(rows, *RUN, CUSTOM_REWARD, *overrides)
    assert (status, "has a video. SGLang gives a video the positions of plain text" in report) == (1, True)
