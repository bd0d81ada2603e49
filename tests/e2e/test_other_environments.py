"""Tests that need other packages than the lock's, each run by pytest in an environment of scripts/setup_layer.sh."""

import os
import subprocess
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

from tests.conftest import ROOT

IN_CI = [
    "test_host_members.py",
    "test_imitation.py::test_sft_then_grpo_is_one_launch",
    "test_launch.py",
    "test_learning.py",
    "test_objective.py::test_every_term_after_a_warm_up_and_the_exact_kl[packed]",
    "test_scripted.py::test_the_gradient_is_the_whole_batch_s",
    "test_scripted.py::test_the_metrics_of_the_release_are_still_logged",  # of the same launch
]
WITH_THE_NEWEST_TORCH = [
    *(f"tests/unit/test_{name}.py" for name in ("softmax", "attention", "passes", "losses")),
    "tests/distributed",
    "tests/e2e/test_rehearsal.py",
]


def python_of(layer):
    if not (ROOT / f".venv-{layer}/orarl-setup").exists():
        pytest.skip(f"needs the environment of `scripts/setup_layer.sh {layer}`")
    return ROOT / f".venv-{layer}/bin/python"


def assert_all_pass(python, folder, *arguments, **variables):
    command = [python, "-m", "pytest", "-q", "-m", "not slow and not gpu", f"--basetemp={folder / 't'}", *arguments]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
    assert "skipped" not in result.stdout.splitlines()[-1], result.stdout[-2000:]


@pytest.mark.parametrize(
    "paths", [pytest.param(IN_CI, id="essential"), pytest.param([""], id="all", marks=pytest.mark.slow)]
)
def test_easyr1(tmp_path, paths):
    if not os.environ.get("EASYR1"):
        pytest.skip("EASYR1 IS NOT TESTED: it is on no package index, so set EASYR1 to a checkout of it")
    checkout = Path(os.environ["EASYR1"]).resolve()
    assert (checkout / "verl/trainer/main.py").exists(), f"EASYR1={checkout} is no checkout of EasyR1."
    assert_all_pass(
        python_of("easyr1"), tmp_path, *(f"tests/easyr1/{path}" for path in paths), PYTHONPATH=str(checkout)
    )


@pytest.mark.environments
def test_vllm_s_own_processor(tmp_path):
    assert_all_pass(python_of("vllm"), tmp_path, "tests/vllm", HF_HUB_OFFLINE="1")


@pytest.mark.environments
def test_the_gpu_kit_under_the_newest_transformers():
    """That version is too new for verl, so the launches are left out."""
    command = [ROOT / "scripts/test_gpu.sh", "--cpu", "--no-launches"]
    variables = os.environ | {"PYTHON": str(python_of("newest-transformers"))}
    kit = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert kit.returncode == 0, kit.stdout[-8000:] + kit.stderr[-2000:]
    assert f"transformers {version('transformers')}" not in kit.stdout


@pytest.mark.slow
def test_the_newest_torch(tmp_path):
    python = python_of("newest-torch")
    assert torch.__version__ < subprocess.check_output(
        [python, "-c", "import torch; print(torch.__version__)"], text=True
    )
    assert_all_pass(python, tmp_path, *WITH_THE_NEWEST_TORCH)
