"""The checks that need no verl: on two gloo ranks, and under NCCL on all the GPUs that there are."""

import functools

import pytest
import torch

from tests.conftest import DEVICES
from tests.distributed.ranks import find_checks, run_checks

REDUCTIONS, SHARDED = "tests.distributed.own_checks", "tests.distributed.sharded_checks"


@pytest.fixture(scope="module", params=DEVICES)
def outcomes(request, tmp_path_factory):
    """By module, each of which runs when a test first asks for it."""
    world = ("gloo", 2) if request.param == "cpu" else ("nccl", torch.cuda.device_count())

    @functools.cache
    def of_module(module):
        return run_checks(*world, tmp_path_factory.mktemp("ranks"), [module])

    return of_module


@pytest.mark.parametrize("check", find_checks([REDUCTIONS]))
def test_reductions(outcomes, check):
    assert outcomes(REDUCTIONS)[check] == "passed", outcomes(REDUCTIONS)[check]


@pytest.mark.parametrize("check", find_checks([SHARDED]))
def test_sharded_passes(outcomes, check):
    assert outcomes(SHARDED)[check] == "passed", outcomes(SHARDED)[check]
