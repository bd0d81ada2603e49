"""On one rank, because torch's count of a CPU's bytes misses those that gloo's threads free."""

import pytest

from tests.conftest import DEVICES
from tests.distributed.ranks import find_checks, run_checks

MODULES = ["tests.distributed.memory_checks"]


@pytest.fixture(scope="module", params=DEVICES)
def outcomes(request, tmp_path_factory):
    return run_checks("gloo" if request.param == "cpu" else "nccl", 1, tmp_path_factory.mktemp("memory"), MODULES)


@pytest.mark.parametrize("check", find_checks(MODULES))
def test_peak_memory(outcomes, check):
    assert outcomes[check] == "passed", outcomes[check]
