import contextlib
import os
from pathlib import Path

import pytest
import torch

with contextlib.suppress(ImportError):  # tests/easyr1 runs in another environment, and needs none
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=150)
    settings.load_profile("seeded")

ROOT = Path(__file__).resolve().parents[1]
_ON_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
DEVICES = ["cpu", pytest.param("cuda", marks=_ON_A_GPU)]


@pytest.fixture(autouse=True)
def _forget_the_think_block():
    """A launch or a command records it in the environment, where it would reach the next test."""
    yield
    os.environ.pop("ORARL_STARTS_IN_THINK_BLOCK", None)


@pytest.fixture(scope="session")
def shared_file():
    """Find a file of the reference data, which is not part of the project."""

    def find(name):
        path = ROOT.parent / "shared" / name
        if not path.exists():
            pytest.skip(f"../shared/{name} is absent")
        return path

    return find
