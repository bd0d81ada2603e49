"""Submits verl's training command with `ray job submit`. It needs only Python and Ray, for scripts/submit.sh."""

from __future__ import annotations  # A machine that only submits may have Python 3.9.

import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from orarl.errors import OraRLError

USAGE = "[--wheel FILE] [options of `ray job submit`] -- TRAINER_ARGUMENTS..."
# Older versions of Ray put this in double quotes for the cluster's shell, so it has no ", $, ` or backslash.
# The plugin checks the other nodes, but cannot speak up where the launcher's own node lacks it.
_LAUNCHER = """
import importlib.metadata, os, platform, sys, urllib.parse
if not any(importlib.metadata.distributions(name='orarl')):
    sys.exit('Node ' + platform.node() + ', which runs the launcher, has no orarl. Install it, or submit with --wheel.')
arguments = [urllib.parse.unquote(word, errors='surrogateescape') for word in sys.argv[1:]]
os.execv(sys.executable, [sys.executable, '-m', 'verl.trainer.main_ppo', *arguments])"""


def make_entrypoint(arguments: Sequence[str]) -> list[str]:
    """Return the job's command. Its arguments are percent-encoded, so no quoting and no shell can change them."""
    words = (quote(word, safe="=+,/:@", errors="surrogateescape").replace("~", "%7E") for word in arguments)
    return ["python", "-c", _LAUNCHER, *words]


def submit(words: Sequence[str], program: str) -> int:
    """Run the command whose arguments `USAGE` describes, and return Ray's exit status."""
    if "--" not in words or {"-h", "--help"} & set(words[: words.index("--")]):
        raise OraRLError(f"usage: {program} {USAGE}")
    end = words.index("--")
    options, wheel = _take_wheel(words[:end])
    with tempfile.TemporaryDirectory() as folder:
        if wheel is not None:
            options += ["--runtime-env-json", json.dumps({"py_modules": _unpack(wheel, Path(folder))})]
        ray = shutil.which("ray", path=os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)]))
        if ray is None:
            raise OraRLError("Submitting a job needs the command `ray`. Run: pip install 'ray[default]'")
        return subprocess.run([ray, "job", "submit", *options, "--", *make_entrypoint(words[end + 1 :])]).returncode


def _take_wheel(words: Sequence[str]) -> tuple[list[str], str | None]:
    options, wheel = [], None
    remaining = iter(words)
    for word in remaining:
        flag, _, value = word.partition("=")
        if flag != "--wheel":
            options.append(word)
        elif not (wheel := value or next(remaining, "")):
            raise OraRLError("--wheel needs a file.")
    if wheel and any(option.startswith("--runtime-env") for option in options):
        raise OraRLError(
            "--wheel makes the job's runtime environment, so leave out --runtime-env. Set variables with "
            "++ray_kwargs.ray_init.runtime_env.env_vars.NAME=VALUE."
        )
    return options, wheel


def _unpack(wheel: str, folder: Path) -> list[str]:
    """Given the file itself, Ray would run pip on every node and install a second torch over the cluster's own."""
    if not zipfile.is_zipfile(wheel):
        raise OraRLError(f"{wheel} is not a wheel. Build one with: pip wheel --no-deps --wheel-dir dist .")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return sorted(map(str, folder.iterdir()))


if __name__ == "__main__":
    try:
        sys.exit(submit(sys.argv[1:], "scripts/submit.sh"))
    except OraRLError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
