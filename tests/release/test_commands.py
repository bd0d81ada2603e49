"""Command lines that were written against the release keep working."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path
from urllib.parse import unquote

import pytest

from tests.conftest import ROOT
from tests.release.surface import command_parsers, describe_flags, released

COMMANDS = released("commands")
# These have their earlier default only where the run says nothing else.
FOLLOW_THE_RUN = [("orarl eval", "--max-tokens"), ("orarl compare", "--methods")]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_keeps_its_flags(command):
    before, now = COMMANDS[command], describe_flags(command_parsers()[command])
    required = {flag for flag in now if now[flag].pop("required")}
    assert required <= {flag for flag in before if before[flag]["required"]}
    for flag, facts in before.items():
        if (command, flag) in FOLLOW_THE_RUN:
            facts = {name: value for name, value in facts.items() if name != "default"}
        unset = {"default": []} if facts["repeats"] else {}
        assert unset | now[flag] | {"required": facts["required"]} == unset | facts, flag


@pytest.fixture
def submit(tmp_path):
    """Run `scripts/submit.sh` with a `ray` that only prints its arguments."""
    ray = tmp_path / "ray"
    ray.write_text(f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv[1:]))\n")
    ray.chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])

    def run(*arguments):
        command = [ROOT / "scripts/submit.sh", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True, text=True)

    return run


def test_submit_passes_ray_s_options_and_the_trainer_s_arguments_on(submit):
    words = json.loads(submit("--no-wait", "--working-dir", ".", "--", "+orarl=paper", "a=b c").stdout)
    assert words[:6] == ["job", "submit", "--no-wait", "--working-dir", ".", "--"]
    assert "verl.trainer.main_ppo" in " ".join(words[6:-2])
    assert list(map(unquote, words[-2:])) == ["+orarl=paper", "a=b c"]  # The job decodes them so.


@pytest.mark.parametrize("flag", [["--wheel", "orarl.whl"], ["--wheel=orarl.whl"]])
def test_submit_ships_a_wheel(submit, tmp_path, flag):
    with zipfile.ZipFile(tmp_path / "orarl.whl", "w") as wheel:
        wheel.writestr("orarl/__init__.py", "")
    words = json.loads(submit(*flag, "--", "a=b").stdout)
    environment = json.loads(words[words.index("--runtime-env-json") + 1])
    assert [Path(module).name for module in environment["py_modules"]] == ["orarl"]


@pytest.mark.parametrize("flag", ["-h", "--help"])
def test_submit_prints_its_usage(submit, flag):
    assert "usage: scripts/submit.sh [--wheel FILE]" in submit(flag).stderr
