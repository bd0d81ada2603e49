"""One body of checks on several processes: under gloo everywhere, and under NCCL where there are enough GPUs."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest
import torch

from orarl.integrations.verl_cpu import PLATFORM
from tests.conftest import ROOT
from tests.distributed.ranks import find_checks

# A GPU machine without verl can still run our own checks.
MODULES = (
    ["own_checks", "verl_checks", "objective_checks", "guard_checks", "speed_checks"]
    if importlib.util.find_spec("verl")
    else ["own_checks"]
)
WORLDS = [
    pytest.param(("gloo", 1), marks=pytest.mark.slow),
    ("gloo", 2),
    pytest.param(("gloo", 4), marks=pytest.mark.slow),
    *(pytest.param(("nccl", count), marks=pytest.mark.gpu) for count in (1, 2, 4)),
]


@pytest.fixture(scope="module", params=WORLDS, ids=lambda world: f"{world[0]}-{world[1]}")
def outcomes(request, tmp_path_factory):
    (backend, count), folder = request.param, tmp_path_factory.mktemp("ranks")
    if backend == "nccl" and torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPU(s)")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    variables = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    variables |= {"RAY_ENABLE_AUTO_CONNECT": "0", "VERL_DISABLE_FLASH_ATTN_CE": "1", "NVIDIA_TF32_OVERRIDE": "0"}
    if backend == "gloo":
        variables |= {"VERL_PLATFORM": PLATFORM, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.distributed.ranks", backend, str(count), folder, *MODULES]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, timeout=900)
    files = [folder / f"{rank}.json" for rank in range(count)]
    return [json.loads(file.read_text()) if file.exists() else {} for file in files], result.stderr[-4000:]


@pytest.mark.parametrize("check", find_checks(MODULES))
def test_on_every_rank(outcomes, check):
    ranks, errors = outcomes
    assert [rank.get(check) for rank in ranks] == ["passed"] * len(ranks), errors
