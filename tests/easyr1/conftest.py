import importlib.util
from pathlib import Path

import pytest

from orarl.errors import OraRLError
from orarl.integrations.installed_host import require_easyr1


@pytest.fixture(scope="session", autouse=True)
def needs_easyr1():
    try:
        require_easyr1()
    except OraRLError:
        pytest.skip("EasyR1 is not installed. It needs an environment of its own: see docs/status.md#testing-easyr1")


@pytest.fixture(scope="session")
def examples():
    folder = Path(importlib.util.find_spec("verl").origin).parents[1] / "examples"
    if not (folder / "config.yaml").exists():
        pytest.skip("EasyR1 is installed without its examples: install its checkout with pip install -e")
    return folder
