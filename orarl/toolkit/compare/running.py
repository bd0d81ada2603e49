"""Runs a comparison's trials, a few at a time, and keeps those that an earlier command finished."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from filelock import FileLock, Timeout
from tqdm import tqdm

from orarl.errors import OraRLError
from orarl.integrations.launch.local_run import make_room, quote
from orarl.toolkit.compare.trials import FAILED, FINISHED, LOG, RECORD, RUNNING, Trial
from orarl.toolkit.report.logs import read_run
from orarl.training.run_record import METRICS

_POLL_SECONDS = 0.5
_CHECKPOINTS = "checkpoints"


class Running(Protocol):
    job: str

    def poll(self) -> str | None:
        """Return None while it runs, and then its error, which is empty after a success."""

    def stop(self) -> None: ...


# It takes a run's arguments, the path of its log, and the id of any job that an earlier command left running.
Start = Callable[[Sequence[str], Path, str], Running]


@contextlib.contextmanager
def locked(out: Path) -> Iterator[None]:
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock = FileLock(out / ".lock").acquire(timeout=0)
    except Timeout:
        raise OraRLError(f"Another comparison is running in {out}.") from None
    except OSError as error:
        raise OraRLError(f"Cannot use {out} as the output folder: {error.strerror}.") from None
    with lock:
        yield


def run_trials(trials: Sequence[Trial], out: Path, start: Start, jobs: int) -> None:
    """Run the unfinished trials, and set the status of each. An interruption stops those that are running."""
    for trial in trials:
        _take_over(trial, out / trial.name)
    waiting = [trial for trial in trials if trial.status != FINISHED]
    running: list[tuple[Trial, Running]] = []
    with tqdm(total=len(trials), initial=len(trials) - len(waiting), unit="run", disable=not trials) as bar:
        try:
            while waiting or running:
                while waiting and len(running) < jobs:
                    trial = waiting.pop(0)
                    running.append((trial, _start(trial, out / trial.name, start)))
                    bar.set_description(", ".join(trial.name for trial, _ in running))
                time.sleep(_POLL_SECONDS)
                for trial, process in list(running):
                    error = process.poll()
                    if error is not None:
                        running.remove((trial, process))
                        _end(trial, out / trial.name, error)
                        bar.update()
        finally:
            for trial, process in running:
                process.stop()
                _end(trial, out / trial.name, "It was interrupted.")


def _take_over(trial: Trial, folder: Path) -> None:
    """Adopt what an earlier command left in the folder: a finished run, or a job that may still be running."""
    earlier = Trial.load(folder)
    if earlier is None:
        return
    if earlier.arguments == trial.arguments:
        changed = [name for name, value in earlier.inputs.items() if trial.inputs.get(name) != value]
        if changed and earlier.status in (FINISHED, RUNNING):
            raise OraRLError(f"{folder} holds a run from before {changed[-1]} changed. Choose another --out.")
        if earlier.status == FINISHED and (folder / METRICS).exists():
            trial.status = FINISHED
        trial.job = earlier.job if earlier.status == RUNNING else ""
    elif earlier.status in (FINISHED, RUNNING):
        pairs = itertools.zip_longest(earlier.arguments, trial.arguments, fillvalue="nothing")
        before, now = next(pair for pair in pairs if pair[0] != pair[1])
        raise OraRLError(f"{folder} holds a run with {before} where this has {now}. Choose another --out.")


def _start(trial: Trial, folder: Path, start: Start) -> Running:
    if not trial.job:
        make_room(folder, [LOG, METRICS, "metrics.groups.jsonl", "metrics.settings.json", _CHECKPOINTS, RECORD])
    paths: dict[str, Path | str] = {
        "++ray_kwargs.ray_init.runtime_env.env_vars.VERL_FILE_LOGGER_PATH": folder / METRICS,
        "trainer.default_local_dir": folder / _CHECKPOINTS,
        "hydra.run.dir": folder,
        "trainer.experiment_name": trial.name.replace("/", "_"),
    }
    own_paths = [f"{key}={quote(path)}" for key, path in paths.items()]
    process = start([*trial.arguments, *own_paths], folder / LOG, trial.job)
    trial.status = RUNNING
    trial.job = process.job
    trial.save(folder)
    return process


def _end(trial: Trial, folder: Path, error: str) -> None:
    trial.error = error = error or _find_log_problem(folder / METRICS)
    trial.status = FAILED if error else FINISHED
    trial.save(folder)


def _find_log_problem(log: Path) -> str:
    """Say why a log shows no finished run, or return empty text. verl can exit with 0 without having trained."""
    if not log.exists():
        return f"It wrote no {log}. A cluster's nodes must see that folder under the same path."
    try:
        run = read_run(log)
    except OraRLError as unreadable:
        return str(unreadable)
    if not run.validation or max(run.validation) < max(1, *run.steps):
        return "It ended without validating a last step. Does trainer.total_epochs allow that many?"
    return ""
