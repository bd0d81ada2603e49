"""The built wheel, and environments that have it or lack it."""

import importlib.metadata
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from packaging.requirements import Requirement

from tests.conftest import ROOT


def build_wheel(folder):
    source = shutil.copytree(ROOT, folder / "source", ignore=shutil.ignore_patterns(".*", "build", "outputs", "*-info"))
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source], check=True)
    shutil.rmtree(source)
    [wheel] = folder.glob("*.whl")
    return wheel


def make_environment(folder, wheel=None):
    """Returns the Python of a new environment, which links to all of this one's packages but orarl."""
    venv.create(folder, symlinks=True)
    python, [packages] = folder / "bin/python", folder.glob("lib/*/site-packages")
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if "orarl" not in package.name and package.name != "hydra_plugins":
            (packages / package.name).symlink_to(package)
    if wheel:
        options = "--no-deps", "--no-index", "--disable-pip-version-check"
        subprocess.run([python, "-m", "pip", "install", *options, wheel], check=True)
    return python


def make_bare_environment(folder, *names):
    """Returns the Python of a new environment, which links to these packages and to those that they require."""
    venv.create(folder, symlinks=True)
    [packages], wanted, entries = folder.glob("lib/*/site-packages"), [(name, "") for name in names], set()
    for name, extra in wanted:  # the list grows
        for distribution in importlib.metadata.distributions(name=name):
            entries |= {file.parts[0] for file in distribution.files}
            for needed in map(Requirement, distribution.requires or ()):
                if not needed.marker or needed.marker.evaluate({"extra": extra}):
                    wanted += {(needed.name, each) for each in ("", *needed.extras)} - set(wanted)
    for entry in entries - {"..", "__pycache__"}:
        (packages / entry).symlink_to(Path(sysconfig.get_path("purelib"), entry))
    return folder / "bin/python"
