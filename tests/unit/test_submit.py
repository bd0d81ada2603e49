"""`orarl submit` and scripts/submit.sh, up to the cluster's shell."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from orarl.cli.main import main
from orarl.integrations.launch.submitting import make_entrypoint
from tests.conftest import ROOT

TYPED = [
    "trainer.default_local_dir=/runs/${trainer.experiment_name}",
    "+orarl=[tasks,auto]",
    "data.train_files=~/a (1)/*.parquet",
    '++algorithm.orarl.oracle.template="\\boxed{{answer}} it\'s `id` $HOME"',
    "~trainer.logger",
    "a=100%41;b&c|d>e#f!",
    "名=é\n\\",
    "",
]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["algorithm.adv_estimator=orarl"], "usage: scripts/submit.sh"),
        (["--wheel", "missing.whl", "--"], "missing.whl is not a wheel"),
        (["--wheel=orarl.whl", "--runtime-env", "env.yaml", "--"], "leave out --runtime-env"),
    ],
)
def test_a_wrong_submission_says_what_to_change(arguments, message, capsys):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run([ROOT / "scripts/submit.sh", *arguments], env=environment, capture_output=True, text=True)
    assert result.returncode != 0
    assert message in result.stderr
    assert main(["submit", *arguments]) == 1
    assert message.replace("scripts/submit.sh", "orarl submit") in capsys.readouterr().err


@pytest.mark.parametrize("shell", ["sh", "bash"])
@pytest.mark.parametrize("join", [subprocess.list2cmdline, shlex.join], ids=["older Ray", "newer Ray"])
def test_arguments_arrive_as_typed_however_ray_joins_them(tmp_path, join, shell):
    (trainer := tmp_path / "verl/trainer").mkdir(parents=True)
    (trainer.parent / "__init__.py").touch()
    (trainer / "main_ppo.py").write_text("import json, sys; print(json.dumps(sys.argv[1:]))")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    printed = subprocess.check_output([shell, "-c", join(make_entrypoint(TYPED))], cwd=tmp_path, env=environment)
    assert json.loads(printed) == TYPED
