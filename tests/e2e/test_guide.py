"""The guide's commands as they are written, outside the checkout and on tiny models."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pandas
import pytest

from orarl.integrations.launch.local_run import local_ray_environment
from tests.conftest import ROOT
from tests.e2e.cluster import start_cluster
from tests.e2e.installing import make_environment
from tests.tiny_model import save_tiny_model
from tests.tiny_vision import save_model, write_video

TINY = (
    "+orarl=cpu trainer.n_gpus_per_node=1 trainer.total_training_steps=1 data.train_batch_size=2 "
    "data.max_prompt_length=768 trainer.val_before_train=false"
)


def read_blocks(heading):
    """Return the guide's description of the user's setup, and then each block of its commands."""
    text = (ROOT / "docs/guide.md").read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return [textwrap.dedent(block) for block in re.findall(r"(?m)(?:^    .*\n)+", text)]


def test_three_commands_lead_from_a_table_to_a_model_that_knows_its_labels(tmp_path):
    rows = [{"text": f"{n}, {word}", "label": word[0]} for n in range(160) for word in ("aaaa", "bbbb")]
    pandas.DataFrame(rows).to_csv(tmp_path / "tickets.csv", index=False)
    setup, commands = read_blocks("From a table to a model")
    hardware = "+orarl=cpu trainer.total_training_steps=2 ++algorithm.orarl.imitation.lr=1e-2"
    ours = {"MODEL": save_tiny_model(tmp_path / "model"), "HARDWARE": f"({hardware})"}
    assert re.findall(r"(?m)^(\w+)=", setup) == list(ours)
    assert len(re.findall(r"(?m)^\w", commands)) == 3
    script = "\n".join(["set -eu", *(f"{name}={value}" for name, value in ours.items()), commands])
    with local_ray_environment() as environment:
        environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
        run = subprocess.run(["bash", "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-4000:] + run.stderr[-4000:]
    [accuracy] = re.findall(r"(?m)^label +accuracy +([\d.]+) .* 64$", run.stdout)
    assert float(accuracy) > 0.4  # The starting model writes no label at all.


def write_charades(folder):
    """As in the real file, some spans end after their video does."""
    lines = []
    for number, name in enumerate(["AO8RW", "Y6R7T", "3MSZA", "KJ1QM"]):
        write_video(folder / f"Charades_v1/{name}.mp4", seconds=3, seed=number)
        lines += [f"{name} 0.0 1.{number}##a person sits down.", f"{name} 1.5 4.{number}##person opens a door."]
    (folder / "charades_sta_train.txt").write_text("\n".join(lines) + "\n")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs several loopback addresses")
def test_its_commands_lead_from_charades_sta_to_a_job_and_an_evaluation(tmp_path, wheel):
    shared, python = tmp_path / "shared", make_environment(tmp_path / "installed", wheel)
    write_charades(shared)
    setup, *stages = read_blocks("One experiment")
    with start_cluster(tmp_path, python) as cluster:
        ours = {"MODEL": save_model(tmp_path / "model", "qwen3_5"), "SHARED": shared, "HELD_OUT": 2}
        ours |= {"CLUSTER": cluster.address, "ONE_NODE": f"({TINY} trainer.use_v1=false)", "ALL_NODES": f"({TINY})"}
        assert re.findall(r"(?m)^(\w+)=", setup) == list(ours)
        # The comparison starts a Ray of its own, which must stay on 127.0.0.1.
        stages[2] = f"(export RAY_ADDRESS=local RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0\n{stages[2]})"
        assert "orarl compare" in stages[2]
        script = "\n".join(["set -eux", *(f"{name}={value}" for name, value in ours.items()), *stages])
        run = cluster.run("bash", "-c", script, python=python)
    assert run.status == 0, run.log[-8000:]
    assert len(stages) == 5

    truths = [cell["ground_truth"] for cell in pandas.read_parquet(shared / "train.parquet")["reward_model"]]
    assert max(float(number) for truth in truths for number in re.findall(r"[\d.]+", truth)) == 3
    assert "Oracles: 6 of all 6 are usable, with a mean score of 1." in run.log
    assert "shared_prompt is on" in run.log
    assert (tmp_path / "outputs/compare/report.html").exists()
    assert "orarl/oracle_boost_mean" in run.log.partition("+ orarl submit")[2]
    assert (shared / "temporal_grounding_orarl/global_step_1").is_dir()
    assert re.search(r"(?m)^temporal_grounding +reward .* 2$", run.log.partition("+ orarl eval")[2])
