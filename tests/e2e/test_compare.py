"""`orarl compare` through the real verl command, and `orarl eval` on the checkpoint that it leaves."""

import subprocess
import sys
from pathlib import Path

import pandas
import pytest

from orarl.integrations.launch.local_run import local_ray_environment, read_json_lines
from orarl.toolkit.report.logs import find_runs
from tests.e2e.cluster import start_cluster
from tests.e2e.launching import CUSTOM_REWARD, KEEP_BARE, LEGACY, TINY_RUN, V1, probe_variables, write_inputs
from tests.verl_data import row

pytestmark = pytest.mark.slow

ROWS = [row("mine", f"Say {truth}.", truth, index=0, split="train", oracle=f"={truth}") for truth in "abcdefgh"]
ORARL = Path(sys.executable).with_name("orarl")


def command(folder, *more):
    paths = {
        "actor_rollout_ref.model.path": "model",
        "data.train_files": "train.parquet",
        "data.val_files": "val.parquet",
    }
    recipe = ["+orarl=cpu", *TINY_RUN, *(f"{key}='{folder / name}'" for key, name in paths.items()), CUSTOM_REWARD]
    recipe.append(KEEP_BARE)
    recipe += ["data.train_batch_size=2", "data.shuffle=true", "actor_rollout_ref.rollout.n=4", LEGACY]
    return [ORARL, "compare", *recipe, "--out", folder / "out", "--seeds", "5", *more]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_inputs(folder := tmp_path_factory.mktemp("compare"), ROWS)
    with local_ray_environment() as environment:
        arguments = command(folder, "trainer.save_freq=2", "--jobs", "2")
        result = subprocess.run(arguments, cwd=folder, env=environment | probe_variables(folder), capture_output=True)
    assert result.returncode == 0, result.stderr[-3000:] + result.stdout
    return folder


def test_both_methods_see_the_same_prompts_and_the_report_has_their_groups(folder):
    grpo, orarl = find_runs([folder / "out"])
    assert grpo.validation[0] == orarl.validation[0]
    assert grpo.validation.keys() == orarl.validation.keys() == {0, 2}
    assert grpo.steps[1]["critic/score/mean"] == orarl.steps[1]["critic/score/mean"]
    assert [group.prompt for group in grpo.groups] == [group.prompt for group in orarl.groups]
    theirs, (*ours, oracle) = grpo.groups[0].rows, orarl.groups[0].rows
    assert [(row.response, row.reward) for row in theirs] == [(row.response, row.reward) for row in ours]
    assert (oracle.response, oracle.reward, oracle.is_oracle) == (f"={orarl.groups[0].prompt[4]}", 1, True)
    assert [sum(row.trained_with is None for row in rows) for rows in (theirs, ours)] == [0, 1]
    assert "OraRL, step 2, mine" in (folder / "out/report.html").read_text()


@pytest.mark.parametrize("trainer", [V1, LEGACY])
def test_grpo_takes_over_the_model_and_the_place_in_the_data_from_sft(tmp_path, trainer):
    write_inputs(tmp_path, ROWS, validation_rows=ROWS[:2])
    pandas.DataFrame(ROWS[2:]).to_parquet(tmp_path / "test.parquet")
    options = ["--methods", "sft_grpo", "--lrs", "sft=0.05,sft_grpo=0.01", "--test", tmp_path / "test.parquet"]
    overrides = [trainer, "trainer.total_training_steps=4", "actor_rollout_ref.actor.use_kl_loss=true"]
    with local_ray_environment() as environment:
        arguments = command(tmp_path, *overrides, "trainer.validation_data_dir=validation", *options)
        environment |= probe_variables(tmp_path)
        result = subprocess.run(arguments, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:] + result.stdout

    [run] = find_runs([tmp_path / "out"])
    assert run.curve("actor/lr") == pytest.approx({1: 0.05 / 4, 2: 0.05 / 2, 3: 0.01, 4: 0.01})  # SFT warms up.
    assert run.validation.keys() == {0, 2, 4}
    assert run.steps[3]["actor/kl_loss"] < 1e-6 < run.steps[4]["actor/kl_loss"]  # The reference is SFT's model.
    prompts = {line["input"] for step in (3, 4) for line in read_json_lines(tmp_path / f"rollouts/{step}.jsonl")}
    imitated = {
        line["response"][1:] for line in read_json_lines(tmp_path / "scored.jsonl") if line["response"][:1] == "="
    }
    assert len(prompts) == 4
    assert imitated >= {truth for truth in "abcdefgh" if f"Say {truth}." not in prompts}
    assert len(read_json_lines(tmp_path / "validation/4.jsonl")) == len(ROWS[2:])
    sampled = sum(2 * 4 * run.steps[step]["response_length/mean"] for step in (3, 4))
    assert (run.sampled_tokens[2], run.sampled_tokens[4]) == (0, pytest.approx(sampled))


@pytest.mark.skipif(sys.platform != "linux", reason="needs another loopback address")
def test_as_ray_jobs_with_one_that_fails(tmp_path):
    write_inputs(tmp_path, [sample | {"extra_info": {"split": "train", "oracle": "wrong"}} for sample in ROWS])
    with start_cluster(tmp_path, sys.executable) as cluster:
        result = cluster.run(*command(tmp_path, "--address", cluster.address))
    assert result.status == 1
    assert "orarl/seed-5 failed. Its job raysubmit_" in result.log
    assert "oracles are unusable" in result.log
    assert [run.trial.status for run in find_runs([tmp_path / "out"])] == ["finished", "failed"]
