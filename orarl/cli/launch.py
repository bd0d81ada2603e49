"""Runs verl's own training command on a private Ray, with its output in a log and a progress bar in its place."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from orarl.errors import OraRLError
from orarl.integrations.local_ray import local_ray_environment

_ERROR_LINE = re.compile(r"^[\w.]*(?:Error|Exception)\b.*(?:\n- .*)*", re.MULTILINE)


def run_verl(overrides: Sequence[str], log_file: Path, metrics_file: Path, steps: int | None) -> None:
    """Train, or raise with the error that ended the run. `trainer.logger` must include `file`."""
    command = [sys.executable, "-m", "verl.trainer.main_ppo", *overrides]
    with local_ray_environment() as environment, log_file.open("w") as log:
        print(shlex.join(command), file=log, flush=True)
        environment |= {"VERL_FILE_LOGGER_PATH": str(metrics_file), "PYTHONUNBUFFERED": "1"}
        process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            _show_progress(process, metrics_file, steps)
        finally:
            signal.signal(signal.SIGTERM, on_terminate)
            _stop(process)
    if process.returncode != 0:
        output = log_file.read_text(errors="replace")
        errors = _ERROR_LINE.findall(output) or output.strip().splitlines()
        raise OraRLError(f"verl stopped with exit status {process.returncode}: {errors[-1]}\nIts log is {log_file}.")


def read_json_lines(path: Path) -> list[dict[str, Any]]:
    """The finished lines of a file that may still be growing, or may not exist yet."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def _show_progress(process: "subprocess.Popen[bytes]", metrics_file: Path, steps: int | None) -> None:
    with tqdm(total=steps, desc="Starting verl", unit="step") as bar:
        while process.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(timeout=1)
            logged = [line for line in read_json_lines(metrics_file) if "critic/score/mean" in line["data"]]
            if logged and logged[-1]["step"] > bar.n:
                bar.set_description("Training", refresh=False)
                bar.set_postfix_str(f"sampled reward {logged[-1]['data']['critic/score/mean']:.2f}", refresh=False)
                bar.update(logged[-1]["step"] - bar.n)
            elif os.isatty(2):
                bar.refresh()  # keeps the clock moving


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """Let a launcher that still runs shut its Ray down."""
    process.terminate()
    try:
        process.wait(timeout=30)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
