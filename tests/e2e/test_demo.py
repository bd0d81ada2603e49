"""`orarl demo`, as a user runs it."""

import json
import subprocess
import sys
from pathlib import Path

import pandas
import pytest

from orarl.cli.demo_data import write_demo_data
from tests.tiny_model import save_tiny_model


def demo(*arguments):
    command = [Path(sys.executable).with_name("orarl"), "demo", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=1500)


def test_it_reports_briefly_and_keeps_earlier_results(tmp_path):
    out = tmp_path / "my 'runs', é=1"
    out.mkdir()
    (out / "summary.json").write_text("earlier")
    result = demo(
        out,
        f"actor_rollout_ref.model.path='{save_tiny_model(tmp_path / 'model')}'",
        "data.max_response_length=24",  # the tiny model spends a token on each character
        "trainer.total_training_steps=2",
    )
    assert result.returncode == 0, result.stderr
    summary = json.loads((out / "summary.json").read_text())
    assert summary.pop("seconds") > 0
    assert summary == {"version": 1, "estimator": "orarl", "steps": 2, "before": 0, "after": 0}
    assert "A held-out question" in result.stdout
    assert "GRPO has nothing to learn from" in result.stdout
    assert "2/2" in result.stderr
    assert len(result.stdout.splitlines()) < 15 < len((out / "verl.log").read_text().splitlines())
    assert "step 2, temporal_grounding" in (out / "report.html").read_text()
    assert (out / "previous-1/summary.json").read_text() == "earlier"


@pytest.mark.parametrize(
    ("argument", "message"),
    [("steps", "not an override"), ("++algorithm.orarl.prun=false", "Did you mean prune?")],
)
def test_a_wrong_override_is_named_without_a_traceback(tmp_path, argument, message):
    result = demo(tmp_path, f"actor_rollout_ref.model.path='{tmp_path}'", argument)
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_no_held_out_timeline_is_trained_on(tmp_path):
    files = tmp_path / "train.parquet", tmp_path / "held_out.parquet"
    write_demo_data(*files)
    train, held_out = (
        {prompt[-1]["content"].partition("When")[0] for prompt in pandas.read_parquet(file)["prompt"]} for file in files
    )
    assert held_out
    assert train.isdisjoint(held_out)


@pytest.mark.slow
def test_the_real_model_gains_half_the_reward(tmp_path):
    result = demo(tmp_path)
    assert result.returncode == 0, result.stderr
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["after"] - summary["before"] >= 0.5
