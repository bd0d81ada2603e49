import json

import pytest

from orarl.cli.main import main


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def evaluate(capsys):
    """Returns what `orarl eval --json` prints, and keeps its standard error in `.notes`."""

    def run(*arguments):
        status, printed = main(["eval", *map(str, arguments), "--json"]), capsys.readouterr()
        assert status == 0, printed.err
        run.notes = printed.err
        return json.loads(printed.out)

    return run


@pytest.fixture
def refused(capsys):
    def run(*arguments):
        assert main(list(map(str, arguments))) == 1
        return capsys.readouterr().err

    return run
