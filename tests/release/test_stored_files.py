"""Files that release 0babcc4 wrote open whole. `stored/README.md` says how each was made.

No command reads the demo's summary, so tests/e2e/test_demo.py checks that today's summary has its fields.
"""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

import orarl
from orarl.cli.main import main
from orarl.samples.demonstrations import read_demonstrations
from orarl.toolkit.compare.schedule import Schedule
from orarl.toolkit.report.logs import find_runs
from tests.release.metric_names import LOG, released_names
from tests.release.preparing import COMMANDS, INPUTS, PREPARED
from tests.tiny_model import make_teacher, response_log_probs

STORED = PREPARED.parent


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def printed_json(capsys):
    def run(*arguments):
        status, printed = main([*map(str, arguments), "--json"]), capsys.readouterr()
        assert status == 0, printed.out + printed.err
        return json.loads(printed.out)

    return run


def json_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


@pytest.mark.parametrize("host", ["verl", "easyr1"])
def test_every_prepared_row_is_read_and_has_an_oracle_with_the_full_score(printed_json, host):
    files = PREPARED / f"{host}.parquet", "--val", PREPARED / f"{host}.held_out.parquet"
    report = printed_json("data", "check", *files, "--skip-media")
    assert {task: (found["train"], found["val"]) for task, found in report["tasks"].items()} == {
        "math": (12, 1),
        "segmentation": (1, 0),
        "spatial_grounding": (3, 1),
        "spatial_intelligence": (3, 0),
        "spatial_temporal_grounding": (1, 0),
        "temporal_grounding": (10, 0),
        "tracking": (1, 0),
        "video_qa": (3, 2),
    }
    assert report["faults"] == {}


@pytest.mark.parametrize("host", ["verl", "easyr1"])
def test_images_inside_prepared_rows_open(printed_json, host):
    report = printed_json("data", "check", PREPARED / f"{host}_embedded.parquet")
    assert report["tasks"] == {"video_qa": {"train": 2, "val": 0, "faults": {}}}


@pytest.mark.parametrize("host", ["verl", "easyr1"])
def test_prepare_takes_the_parquet_and_the_manifest_for_its_own_and_replaces_them(host):
    for path in PREPARED.glob(f"{host}.*"):
        shutil.copy(path, ".")
    _, *flags = COMMANDS[f"{host}_embedded"]
    assert main(["data", "prepare", str(INPUTS / "embedded.parquet"), *flags, "--out", f"{host}.parquet"]) == 0
    assert json.loads(Path(f"{host}.manifest.json").read_text())["files"]["train"]["rows"] == 2
    assert not Path(f"{host}.held_out.parquet").exists()


def test_generated_demonstrations_are_read():
    found = list(read_demonstrations(STORED / "demonstrations.jsonl"))
    assert [(each.response, each.finished, each.weight, each.origin) for each in found] == [
        ("t9]", True, None, "teacher"),
        ("Yd}1dZ", False, None, "teacher"),
        (",Y9fwv", False, None, "teacher"),
    ]
    assert [each.prompt for each in found] == [
        [{"role": "user", "content": "Why?"}],
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Café?"}],
        [{"role": "user", "content": "Count to three."}],
    ]


def test_the_command_that_generated_them_keeps_them_and_needs_no_teacher(capsys):
    shutil.copy(STORED / "demonstrations.jsonl", ".")
    flags = ["--teacher", "teacher", "--data", str(INPUTS / "prompts.jsonl"), "--max-tokens", "6"]
    assert main(["teacher", "generate", *flags, "--out", "demonstrations.jsonl"]) == 0
    assert "holds 3 answers" in capsys.readouterr().out
    assert Path("demonstrations.jsonl").read_bytes() == (STORED / "demonstrations.jsonl").read_bytes()


def test_predictions_get_the_scores_that_they_got(printed_json):
    """The answer "1 to 5" meets the spans [1, 5], [3, 7] and [6, 9], with IoUs of 1, 1/3 and 0."""
    results = printed_json("eval", "--predictions", STORED / "predictions.jsonl")
    spans = {"mIoU": 4 / 9, "R1@0.3": 2 / 3, "R1@0.5": 1 / 3, "R1@0.7": 1 / 3, "format_violations": 0, "reward": 4 / 9}
    expected = {"temporal_grounding": spans, "math": {"accuracy": 1, "format_violations": 0, "reward": 1}}
    assert results.keys() == expected.keys()
    for task, measures in expected.items():
        assert {name: results[task][name] for name in measures} == pytest.approx(measures)


@pytest.fixture
def run():
    [found] = find_runs([STORED / "comparison"])
    assert found.notes == []
    return found


def test_a_run_s_record_is_read(run):
    record = json.loads(LOG.with_name("run.json").read_text())
    assert record.pop("orarl_format") == 1
    assert {name: getattr(run.trial, name) for name in record} == record
    assert STORED / "comparison" / run.trial.name == LOG.parent


def test_the_same_comparison_has_the_recorded_arguments(run):
    """Otherwise `orarl compare` would refuse to go on with a folder of the release."""
    schedule = Schedule(None, None, ["+orarl=cpu", "actor_rollout_ref.rollout.n=4"], ["orarl"], [5], [0.05])
    [trial] = schedule.results({"orarl": 0.05})
    assert trial.arguments == run.trial.arguments


def test_a_run_s_metrics_and_its_group_log_are_read(run):
    assert run.steps == {line["step"]: line["data"] for line in json_lines(LOG)}
    logged = json_lines(LOG.with_name("metrics.groups.jsonl"))
    assert [group.pop("orarl_format") for group in logged] == [1, 1]
    assert [asdict(group) for group in run.groups] == logged


def test_a_non_finite_batch_loads_without_running_code_and_can_be_replayed():
    """No command reads it. tests/distributed/guard_checks.py checks that the same fault saves the same rows today."""
    batch = torch.load(STORED / "nonfinite_batch.pt", weights_only=True)
    assert (batch["format"], batch["step"]) == (1, 1)
    rows = {row["sample"]: row for row in batch["rows"]}
    assert list(rows) == ["row 0", "row 1", "row 2", "row 3", "row 4", "line 1", "line 2", "line 3"]
    assert rows["row 1"]["teacher_log_probs"].isnan().all()
    healthy = rows["row 0"]
    replayed = response_log_probs(make_teacher(), healthy["prompt"], healthy["response"])
    torch.testing.assert_close(healthy["teacher_log_probs"], replayed, rtol=0, atol=1e-4)


def test_a_plan_has_the_metrics_of_the_release_that_need_no_trainer():
    plan = orarl.plan_step([0.1, 0.9, 0.4, 0.2, 0.3, 1.0], ["a"] * 6, [False] * 5 + [True], orarl.OraRLConfig())
    of_a_trainer = released_names(("orarl/oracles_", "orarl/oracle_score_", "orarl/groups_left_out", "orarl/padding"))
    assert released_names("orarl/") - of_a_trainer - plan.metrics.keys() == set()
