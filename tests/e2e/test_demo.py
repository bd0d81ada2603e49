"""`orarl demo`, as a user runs it."""

import itertools
import json
import re
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import pandas
import pytest

from orarl.cli.demo import write_demo_data
from tests.conftest import ROOT
from tests.tiny_model import make_teacher, make_tokenizer, save_tiny_model


def demo(*arguments):
    command = [Path(sys.executable).with_name("orarl"), "demo", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=1500)


def quick_learner():
    """Return a tiny model that can gain reward in two steps of the recipe, and its tokenizer.

    Each whole answer is one token. The last layer starts near 0, so one update decides which tokens are the likeliest.
    At first no answer is among them, so only the oracles can teach one.
    """
    tokenizer = make_tokenizer()
    characters = len(tokenizer)
    tokenizer.add_tokens([f"<answer>{start} to {end}</answer>" for start, end in itertools.combinations(range(10), 2)])
    model = make_teacher(vocab_size=len(tokenizer))
    model.lm_head.weight.data *= 1e-5
    model.lm_head.weight.data[characters:] = 0
    return model, tokenizer


def overlap(response, annotation):
    """Return the IoU of a response such as "<answer>1 to 3</answer>" and a span such as "[2, 5]"."""
    answer = re.fullmatch(r"<answer>(\d) to (\d)</answer>", response.strip())
    if answer is None:
        return 0
    start, end = map(int, answer.groups())
    true_start, true_end = json.loads(annotation)
    return max(0, min(end, true_end) - max(start, true_start)) / (max(end, true_end) - min(start, true_start))


def test_it_gains_reward_reports_briefly_and_keeps_earlier_results(tmp_path):
    out = tmp_path / "my 'runs', é=1"
    out.mkdir()
    (out / "summary.json").write_text("earlier")
    result = demo(
        out,
        f"actor_rollout_ref.model.path='{save_tiny_model(tmp_path / 'model', *quick_learner())}'",
        "actor_rollout_ref.rollout.top_k=10",
        "data.max_response_length=2",
        "trainer.total_training_steps=2",
    )
    assert result.returncode == 0, result.stderr
    answers = [json.loads(line) for line in (out / "answers/2.jsonl").read_text().splitlines()]
    after = fmean(overlap(answer["output"], answer["gts"]) for answer in answers)
    assert len(answers) == 64
    assert after > 0.05

    summary = json.loads((out / "summary.json").read_text())
    assert summary.keys() == json.loads((ROOT / "tests/release/stored/summary.json").read_text()).keys()
    assert summary.pop("seconds") > 0
    assert summary == {"version": 1, "estimator": "orarl", "steps": 2, "before": 0, "after": pytest.approx(after)}
    assert f"Held-out reward: 0.00 before, {after:.2f} after" in result.stdout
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
