"""Runs verl's own training command with its output in a log, on a Ray that stays local and sends no telemetry."""

import contextlib
import io
import itertools
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from orarl.errors import OraRLError

MODULE = "verl.trainer.main_ppo"
_ERROR_LINE = re.compile(r"^[\w.]*(?:Error|Exception)\b.*(?:\n- .*)*", re.MULTILINE)


@contextlib.contextmanager
def local_ray_environment() -> Iterator[dict[str, str]]:
    """Yield the environment for a verl process that starts a private Ray on 127.0.0.1, with no telemetry."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    with tempfile.TemporaryDirectory(prefix="orarl-") as home:
        # Even with usage statistics off, Ray asks cloud metadata addresses where it runs, unless it finds this file.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
        yield {
            "PYTHONUSERBASE": str(Path.home() / ".local"),
            **os.environ,
            "HOME": home,
            "XDG_CACHE_HOME": str(cache),  # downloaded models stay where the real home has them
            "RAY_ADDRESS": "local",  # never join a cluster that is already running
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes 127.0.0.1 the node's address
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # Ray otherwise reports that statistics are off
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }


class Launch:
    job = ""  # Only a run on a cluster has a job id.

    def __init__(self, arguments: Sequence[str], log: Path, environment: Mapping[str, str]) -> None:
        self._log = log
        command = [sys.executable, "-m", MODULE, *arguments]
        with log.open("w", encoding="utf-8") as file:
            print(shlex.join(command), file=file, flush=True)
            environment = {**environment, "PYTHONUNBUFFERED": "1"}
            self._process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )

    def poll(self, seconds: float = 0) -> str | None:
        """Return None while verl runs. Afterwards return its error message, which is empty if it succeeded."""
        try:
            status = self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        if not status:
            return ""
        return f"verl stopped with exit status {status}: {find_error(self._log.read_text('utf-8', 'replace'))}"

    def stop(self) -> None:
        """Stop verl, and give it time to shut its Ray down."""
        self._process.terminate()
        if self.poll(30) is None:
            self._process.kill()
            self._process.wait()


def run_verl(overrides: Sequence[str], log_file: Path, metrics_file: Path, steps: int | None) -> None:
    """Train on a private Ray with a progress bar, or raise. `trainer.logger` must include `file`."""
    with local_ray_environment() as environment, interruptible():
        launch = Launch(overrides, log_file, environment | {"VERL_FILE_LOGGER_PATH": str(metrics_file)})
        try:
            error = _show_progress(launch, metrics_file, steps)
        finally:
            launch.stop()
    if error:
        raise OraRLError(f"{error}\nIts log is {log_file}.")


def find_error(output: str) -> str:
    return str((_ERROR_LINE.findall(output) or output.strip().splitlines() or ["it printed nothing"])[-1])


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Treat SIGTERM like Ctrl-C inside the block, so that both clean up."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@contextlib.contextmanager
def quiet_verl() -> Iterator[None]:
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="verl|ray|torch|hydra")
        yield


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    """Return the last value of each key, as Hydra reads it."""
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    values = {}
    for text in overrides:
        try:
            override = OverridesParser.create().parse_override(text)
        except HydraException as error:
            raise OraRLError(f"{text!r} is not an override of the form KEY=VALUE: {error}") from None
        values[override.key_or_group] = override.value()
    return values


def quote(path: Path | str) -> str:
    """Return the path quoted for an override, so that Hydra reads it literally."""
    from hydra.core.override_parser.types import Quote, QuotedString

    return QuotedString(str(path).replace("${", "\\${"), Quote.double).with_quotes()


def make_room(folder: Path, names: Sequence[str]) -> Path | None:
    """Create the folder. Move any files of an earlier run into a new subfolder, and return that."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OraRLError(f"Cannot use {folder} as the output folder: {error.strerror}.") from None
    if not (earlier := [folder / name for name in names if (folder / name).exists()]):
        return None
    candidates = (folder / f"previous-{number}" for number in itertools.count(1))
    aside = next(path for path in candidates if not path.exists())
    aside.mkdir()
    for path in earlier:
        path.rename(aside / path.name)
    return aside


def read_json_lines(path: Path) -> list[dict[str, Any]]:
    """Return the finished lines of a file that may still be growing, or may not exist yet."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def _show_progress(launch: Launch, metrics_file: Path, steps: int | None) -> str:
    error = None
    with tqdm(total=steps, desc="Starting verl", unit="step") as bar:
        while error is None:
            error = launch.poll(1)
            logged = [line for line in read_json_lines(metrics_file) if "critic/score/mean" in line["data"]]
            if logged and logged[-1]["step"] > bar.n:
                bar.set_description("Training", refresh=False)
                bar.set_postfix_str(f"sampled reward {logged[-1]['data']['critic/score/mean']:.2f}", refresh=False)
                bar.update(logged[-1]["step"] - bar.n)
            elif os.isatty(2):
                bar.refresh()  # keeps the clock moving
    return error
