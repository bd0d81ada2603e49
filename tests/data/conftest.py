import json
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet
import pytest

from orarl.cli.main import main
from orarl.integrations.launch.local_run import read_json_lines


@dataclass
class Prepared:
    path: Path
    printed: str

    @property
    def rows(self):
        return pyarrow.parquet.read_table(self.path).to_pylist()

    @property
    def held_out(self):
        return pyarrow.parquet.read_table(self.path.with_suffix(".held_out.parquet")).to_pylist()

    @property
    def truths(self):
        return [row["reward_model"]["ground_truth"] for row in self.rows]

    @property
    def left_out(self):
        return read_json_lines(self.path.with_suffix(".left_out.jsonl"))

    @property
    def reasons(self):
        return {entry["place"]: f"{entry['kind']}: {entry['reason']}" for entry in self.left_out}

    @property
    def manifest(self):
        return json.loads(self.path.with_suffix(".manifest.json").read_text())


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def prepare(capsys):
    def run(*arguments, out="out/train.parquet"):
        status, printed = main(["data", "prepare", *map(str, arguments), "--out", out]), capsys.readouterr()
        assert status == 0, printed.err
        return Prepared(Path(out), printed.out)

    return run


@pytest.fixture
def refused(capsys):
    """Returns the message of a `prepare` that fails."""

    def run(*arguments, out="out/train.parquet"):
        assert main(["data", "prepare", *map(str, arguments), "--out", out]) == 1
        return capsys.readouterr().err

    return run


@pytest.fixture
def check(capsys):
    def run(*arguments):
        status, printed = main(["data", "check", *map(str, arguments), "--json"]), capsys.readouterr()
        assert printed.out, printed.err
        report = json.loads(printed.out)
        assert status == (not report["ok"]) == bool(report["faults"])
        return report

    return run
