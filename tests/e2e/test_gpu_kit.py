"""The GPU kit on the CPU, in an environment like a bare GPU machine's."""

import os
import re
import subprocess
import sys

import pytest

from tests import gpu_kit
from tests.conftest import ROOT
from tests.e2e.installing import make_bare_environment


def run_kit(*arguments, **variables):
    command = [ROOT / "scripts/test_gpu.sh", *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.environments
def test_every_part_runs_without_verl_or_an_installed_orarl(tmp_path):
    python = make_bare_environment(tmp_path, "torch", "transformers", "triton", "pytest")
    for module in ("verl", "ray", "orarl", "hypothesis", "wrapt", "pyarrow"):
        assert subprocess.run([python, "-c", f"import {module}"], cwd=tmp_path, capture_output=True).returncode
    kit = run_kit("--cpu", PYTHON=str(python))
    assert kit.returncode == 0, kit.stdout[-6000:] + kit.stderr[-3000:]
    table = dict(re.findall(r"(?m)^\| (.*) \| (.*) \|$", kit.stdout))
    assert all(re.fullmatch(r"\d+ passed", table[part]) for part in gpu_kit.TESTS), table
    assert all("times as fast" in table[part] for targets in gpu_kit.TARGETS.values() for part in targets)
    assert "No card: the CPU, at tiny sizes; torch 2." in kit.stdout
    assert "Skipped:\n- the launches on text and on video: they need verl\n- CUDA, NCCL and the speed" in kit.stdout


@pytest.mark.environments
def test_its_launches_are_rehearsed():
    kit = run_kit("--cpu", "--launches", PYTHON=sys.executable)
    assert kit.returncode == 0, kit.stdout[-3000:] + kit.stderr[-8000:]
    for kind in ("text", "video"):
        assert re.search(rf"launch on {kind} \| the sampler agrees .* a step takes .* GiB, and GRPO's", kit.stdout)


def test_arguments_choose_among_its_tests():
    kit = run_kit("--cpu", "-k", "entropy_alone", PYTHON=sys.executable)
    assert kit.returncode == 0, kit.stdout[-3000:]
    assert "| The tests that you chose | 2 passed |\n\nSkipped:\n- the other tests" in kit.stdout


def test_each_part_has_tests_for_a_gpu():
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "gpu", *gpu_kit.TESTS.values()]
    listed = subprocess.check_output(command, cwd=ROOT, text=True)
    assert [path for path in gpu_kit.TESTS.values() if path not in listed] == []


def test_it_fails_without_a_gpu():
    kit = run_kit(CUDA_VISIBLE_DEVICES="", PYTHON=sys.executable)
    assert (kit.returncode, kit.stderr) == (1, "No GPU found: torch sees none. With --cpu the kit runs on the CPU.\n")


def test_a_failure_a_skip_a_hang_and_a_missed_target_are_each_reported(tmp_path, monkeypatch):
    (tmp_path / "test_some.py").write_text("import pytest\ndef test_a(): 1 / 0\ndef test_b(): pytest.skip('no room')\n")
    (tmp_path / "hang.py").write_text("import time\ntime.sleep(600)\n")
    kit = gpu_kit.Kit(tmp_path, on_cpu=True)
    assert kit.test("Some", tmp_path / "test_some.py") == ("Some", "1 FAILED, 1 skipped", False)
    assert kit.skipped == ["test_b: no room"]
    monkeypatch.setattr(gpu_kit, "SECONDS_FOR_A_PART", 1 / gpu_kit.CPU_PATIENCE)
    [line] = kit.measure(str(tmp_path / "hang.py"), {"Slow": 2})
    assert line == ("Slow", "FAILED: it did not end in the 1 s that it had", False)
    line = gpu_kit.judge("Passes", {"speed_up": 7.9, "size": "4 rows"}, 8)
    assert line == ("Passes", "7.9 times as fast (4 rows): the target of 8 is MISSED", False)
