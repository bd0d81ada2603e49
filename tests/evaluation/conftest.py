import json
import threading
from pathlib import Path

import pytest

from orarl.cli.main import main
from tests.annotated import RECORDS, write_media, write_records
from tests.evaluation.serving import Server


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


@pytest.fixture
def media(capsys):
    write_media(Path())
    assert main(["data", "prepare", str(write_records(Path("all.jsonl"), RECORDS)), "--out", "all.parquet"]) == 0
    capsys.readouterr()
    return "all.parquet"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("OPENAI_API_KEY", "for another server")
    monkeypatch.setenv("OPENAI_ORG_ID", "for another server")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: for another server")
    with Server() as listener:
        threading.Thread(target=listener.serve_forever, args=(0.01,)).start()
        yield listener
        listener.shutdown()
