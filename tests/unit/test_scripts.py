"""The shell scripts, where they stop before they start anything."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["algorithm.adv_estimator=orarl"], "usage: scripts/submit.sh"),
        (["--wheel", "missing.whl", "--"], "missing.whl is not a wheel"),
        (["--wheel=orarl.whl", "--runtime-env", "env.yaml", "--"], "leave out --runtime-env"),
    ],
)
def test_a_wrong_submission_says_what_to_change(arguments, message):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run([ROOT / "scripts/submit.sh", *arguments], env=environment, capture_output=True, text=True)
    assert result.returncode != 0
    assert message in result.stderr
