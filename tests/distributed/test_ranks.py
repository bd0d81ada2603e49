"""One body of checks on several processes: under gloo everywhere, and under NCCL where there are enough GPUs."""

import pytest
import torch

from tests.distributed.ranks import find_checks, run_checks

PARTS = ("own", "verl", "objective", "guard", "speed", "fault", "self_check")
MODULES = [f"tests.distributed.{part}_checks" for part in PARTS]
WORLDS = [
    pytest.param(("gloo", 1), marks=pytest.mark.slow),
    ("gloo", 2),
    pytest.param(("gloo", 4), marks=pytest.mark.slow),
    *(pytest.param(("nccl", count), marks=pytest.mark.gpu) for count in (1, 2, 4)),
]


@pytest.fixture(scope="module", params=WORLDS, ids=lambda world: f"{world[0]}-{world[1]}")
def outcomes(request, tmp_path_factory):
    backend, count = request.param
    if backend == "nccl" and torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPU(s)")
    return run_checks(backend, count, tmp_path_factory.mktemp("ranks"), MODULES)


@pytest.mark.parametrize("check", find_checks(MODULES))
def test_on_every_rank(outcomes, check):
    assert outcomes[check] == "passed", outcomes[check]
