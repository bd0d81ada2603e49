"""What stops a run before any weights load, and the recipes."""

import importlib
import shlex
import sys
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from orarl.cli.main import main
from orarl.errors import OraRLError
from orarl.toolkit.prepare.easyr1_run import use_prepared_data
from tests.annotated import RECORDS, write_records
from tests.conftest import ROOT
from tests.easyr1.launching import ACTOR, launch
from tests.tiny_model import save_tiny_model

OURS = "algorithm.orarl"


@pytest.fixture
def read(tmp_path, monkeypatch, examples):
    """Reads a command as the launcher does, up to where Ray would start."""
    monkeypatch.syspath_prepend(Path(__file__).with_name("no_gpu"))
    importlib.import_module("vllm_stand_in").install()
    from orarl.integrations.easyr1 import launcher

    class Started(Exception):
        pass

    def stop():
        raise Started(sys._getframe(1).f_locals["ppo_config"])

    def read(*arguments):
        monkeypatch.setattr(sys, "argv", ["", *arguments])
        with pytest.raises(Started) as started:
            launcher.launch(use_prepared_data)
        return started.value.args[0]

    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(examples)
    monkeypatch.setattr(launcher.stock, "ray", type("Ray", (), {"is_initialized": stop}))
    monkeypatch.setattr(launcher, "_show_our_log", lambda: None)
    return read


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"{OURS}.keep_negativ=1", "Did you mean keep_negative?"),
        (f"{OURS}=3", "is a section"),
        ("+orarl=auto", "presets of \\+orarl are verl's"),
        ("algorithm.adv_estimator=OraRL", "lower case"),
        (f"{OURS}.guards.kl_every=1 worker.actor.ulysses_size=2", "need whole rows of logits"),
        (f"{OURS}.offline.path=a worker.actor.fsdp.enable_cpu_offload=true", "demonstrations have their own"),
        (f"{OURS}.opd.weight=1", "needs a teacher"),
        (f"{OURS}.opd.task_weight=0", "leaves nothing to train"),
        (f"algorithm.adv_estimator=rloo {OURS}.opd.weight=1 {OURS}.teacher.path=big", "Set it to grpo or orarl"),
        (f"{ACTOR}.micro_batch_size_per_device_for_update=3", r"80 of an update's 128 x 5 .* one of \[1, 2, 4, 5, 8,"),
        (f"{ACTOR}.global_batch_size=1", "Raise worker.actor.global_batch_size to 8"),
        (f"{ACTOR}.fsdp.enable_cpu_offload=true", "micro_batch_size_per_device_for_update=80, or use"),
        ("data.format_prompt=nowhere.jinja", "data.format_prompt names nowhere.jinja, which does not exist"),
        ("config=nowhere.yaml", "Cannot read config=nowhere.yaml"),
        ("worker.reward.reward_function=orarl", "data.train_files must be a file of records"),
    ],
)
def test_a_wrong_setting_is_named_before_ray_starts(read, arguments, message):
    with pytest.raises(OraRLError, match=message):
        read("config=examples/config.yaml", "algorithm.adv_estimator=orarl", *arguments.split())


def test_records_without_their_media_name_the_setting(read):
    files = [f"data.{key}_files={write_records(Path('records.jsonl'), RECORDS)}" for key in ("train", "val")]
    with pytest.raises(OraRLError, match=r"records.jsonl, line 1: there is no file .* is data.image_dir"):
        read("config=examples/config.yaml", "worker.reward.reward_function=orarl", *files)


def test_a_row_may_lack_its_media(read):
    from orarl.integrations.easyr1.dataset import Dataset

    path = write_records(Path("rows.jsonl"), [{"prompt": "<image>", "images": ["a.png"]}, {"prompt": "Why?"}])
    dataset = Dataset(str(path), None, None, filter_overlong_prompts=False)
    assert dataset._build_messages(row := dataset.dataset[1])[0]["content"] == [{"type": "text", "text": "Why?"}]
    assert row["images"] == []


def test_our_settings_under_grpo_are_called_idle_and_the_trainer_is_stock(read, caplog):
    assert not read("config=examples/config.yaml", f"{OURS}.keep_negative=1").needs_our_trainer
    assert f"{OURS}.keep_negative has no effect" in caplog.text


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("recipes/easyr1/*.yaml")), ids=lambda path: path.stem)
def test_each_recipe_s_launch_line_passes_the_checks(read, recipe):
    lines = [line.strip("# ") for line in recipe.read_text().splitlines()]
    [copying], [line] = ([line for line in lines if line.startswith(start)] for start in ("orarl recipes", "python -m"))
    assert main(shlex.split(copying)[1:]) == 0
    arguments = [word for word in shlex.split(line)[3:] if "KEY=" not in word]
    if OmegaConf.load(recipe).worker.reward.reward_function == "orarl":
        files = write_records(Path("records.jsonl"), RECORDS[-1:])
        arguments += [f"data.{key}_files={files}" for key in ("train", "val")]
    assert read(*(word for word in arguments if "=" in word)).uses_oracles


def test_oracles_that_the_reward_function_rejects_stop_the_run_before_any_worker(tmp_path):
    save_tiny_model(tmp_path / "model")
    write_records(tmp_path / "train.jsonl", [{"prompt": f"Say {n}", "answer": str(n)} for n in range(4)])
    (tmp_path / "reward.py").write_text(
        "def main(rows): return [{'overall': int(1 / int(row['response']))} for row in rows]"
    )
    sizes = "data.rollout_batch_size=4", f"{ACTOR}.global_batch_size=4", "worker.rollout.n=4"
    run = launch(tmp_path, "algorithm.adv_estimator=orarl", "worker.reward.reward_function=reward.py", *sizes)
    assert (run.status, "WorkerDict" in run.log) == (1, False)
    assert "orarl: 3 of a sample of 4 oracles are unusable. For example, [data, index 0, prompt 'Say 0']" in run.log
    assert "the reward function raised ZeroDivisionError" in run.log


@pytest.mark.parametrize("command", ["demo", "doctor", "compare"])
def test_the_commands_for_verl_say_that_this_is_easyr1(command, capsys, tmp_path):
    assert main([command, *["--out", str(tmp_path)] * (command == "compare")]) == 1
    assert "is EasyR1. Train it with `python -m orarl.easyr1`" in "".join(capsys.readouterr())
