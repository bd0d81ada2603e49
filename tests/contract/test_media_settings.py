"""What the doctor, and so the trainer at its start, says of prepared data with media, and of a launcher's tasks."""

import os
import threading
from pathlib import Path
from unittest import mock

import pytest
from qwen_vl_utils import vision_process

from orarl import OraRLError, register_task
from orarl.cli.main import main
from orarl.integrations.verl_plugin.startup.cluster import ship_tasks
from orarl.models.media import read_video
from orarl.tasks.registry import TASKS
from tests.annotated import RECORDS, write_media, write_records
from tests.tiny_model import save_tiny_model
from tests.tiny_vision import draw, save_model, write_video
from tests.verl_config import launch_arguments, verl_config

FILES = "actor_rollout_ref.model.path=model", "data.train_files=train.parquet", "data.val_files=train.parquet"


@pytest.fixture
def doctor(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    monkeypatch.setitem(vision_process.VIDEO_READER_BACKENDS, vision_process.get_video_reader_backend(), read_video)
    save_model(tmp_path / "model")
    write_media(tmp_path)
    assert main(["data", "prepare", str(write_records(Path("a.jsonl"), RECORDS)), "--out", "train.parquet"]) == 0

    def run(*overrides):
        with mock.patch.dict(os.environ):
            status = main(["doctor", *launch_arguments("seven_tasks"), *FILES, "data.train_batch_size=8", *overrides])
        return status, capsys.readouterr().out

    return run


def test_the_seven_task_recipe_takes_prepared_data(doctor):
    status, printed = doctor()
    assert status == 0, printed
    assert "8 of all 8 are usable, with a mean score of 1." in printed


@pytest.mark.parametrize(
    ("change", "override", "message"),
    [
        (lambda: None, "reward.custom_reward_function.path=null", "Add +orarl=tasks"),
        (lambda: None, "data.max_prompt_length=100", "tokens, over data.max_prompt_length=100"),
        (lambda: Path("6.png").unlink(), "data.shuffle=true", "6.png, which is not on this node"),
        (lambda: Path("0.mp4").write_text("?"), "data.shuffle=true", "cannot read the media of [temporal_grounding"),
        (lambda: save_tiny_model(Path("text")), "actor_rollout_ref.model.path=text", "has no processor for text"),
    ],
)
def test_a_run_that_would_lose_its_prompts_stops(doctor, change, override, message):
    change()
    status, printed = doctor(override)
    assert status == 1
    assert message in printed


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_the_cpu_s_video_reader_picks_the_frames_of_qwen_s_own(tmp_path, name):
    path = write_video(tmp_path / name, seconds=5, seed=7)
    video, metadata, rate = read_video({"video": f"file://{path}", "nframes": 4, "video_start": 1, "video_end": 4})
    assert (metadata["frames_indices"], metadata["fps"], rate) == ([4, 8, 12, 16], 4, pytest.approx(16 / 13))
    for frame, number in zip(video.permute(0, 2, 3, 1).float().numpy(), metadata["frames_indices"], strict=True):
        assert min(range(20), key=lambda other: abs(frame - draw(64, 64, (7, other))).mean()) == number


@pytest.mark.parametrize(
    ("held", "message"),
    [(threading.Lock(), "cannot pickle"), (os.urandom(50_000), "over 48000")],
    ids=["lock", "large"],
)
def test_a_launcher_s_task_that_cannot_travel_says_where_to_register_it(monkeypatch, held, message):
    monkeypatch.setitem(TASKS, "mine", None)
    register_task("mine", score=lambda *_: bool(held), oracle=str)
    with pytest.raises(OraRLError, match=f"{message}.*entry point"):
        ship_tasks(verl_config("+orarl=tasks"))
    ship_tasks(config := verl_config())
    assert config == verl_config()
