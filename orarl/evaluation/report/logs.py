"""Reads runs: verl's or EasyR1's file log, and beside it any sampled groups and the record of a comparison."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from orarl.data.readers.text_files import unreadable
from orarl.data.schema import FORMAT_KEY
from orarl.errors import OraRLError, excerpt
from orarl.evaluation.comparison.trials import METRICS, RECORD, Trial
from orarl.training.group_log import EASYR1_LOG, FORMAT, SUFFIX, GroupRow, LoggedGroup, beside

SAMPLED_REWARD = "critic/score/mean"
_FROM_EASYR1 = {"val/reward_score": "val-core/all/reward/mean@1", "timing_s/old": "timing_s/old_log_prob"}
_OTHER_OUTPUTS = ("previous-", "checkpoints", "answers")  # how the names of folders begin that hold no run's log


@dataclass
class Run:
    path: Path
    steps: dict[int, dict[str, float]] = field(default_factory=dict)  # each one's metrics
    groups: list[LoggedGroup] = field(default_factory=list)
    trial: Trial | None = None
    notes: list[str] = field(default_factory=list)

    def curve(self, name: str) -> dict[int, float]:
        return {step: metrics[name] for step, metrics in sorted(self.steps.items()) if name in metrics}

    @property
    def validation(self) -> dict[int, float]:
        """The mean over the data sources of what verl calls their core score."""
        curve = {}
        for step, metrics in sorted(self.steps.items()):
            names = (
                name for name in metrics if name.startswith("val-core/") and name.rpartition("/")[2][:5] == "mean@"
            )
            if scores := [metrics[name] for name in names]:
                curve[step] = fmean(scores)
        return curve

    @property
    def after(self) -> float | None:
        return next((score for step, score in reversed(self.validation.items()) if step), None)

    @property
    def seconds(self) -> dict[int, float]:
        """Of training, up to each step."""
        total, spent = 0.0, self.curve("timing_s/step")
        return {step: (total := total + spent.get(step, 0)) for step in sorted(self.steps)}


def find_runs(paths: Sequence[Path]) -> list[Run]:
    logs = []
    for path in paths:
        if not (found := list(_find_logs(path)) if path.is_dir() else [path]):
            raise OraRLError(f"{path} holds no log of verl. Train with trainer.logger=[console,file].")
        logs += found
    return [read_run(log) for log in {log.resolve(): log for log in logs}.values()]


def read_run(path: Path) -> Run:
    run = Run(path, trial=Trial.load(path.parent) if path.name == METRICS else None)
    if run.trial is not None and not path.exists():  # it failed at its start
        return run
    for where, line in _read_lines(path, run.notes):
        line = _as_verls(line) if path.name == EASYR1_LOG else line
        if not (isinstance(line, dict) and type(line.get("step")) is int and isinstance(line.get("data"), dict)):
            raise OraRLError(f"{where} is not a line of verl's file log, with a `step` and `data`: {excerpt(line)}.")
        numbers = {name: value for name, value in line["data"].items() if type(value) in (int, float)}
        run.steps.setdefault(line["step"], {}).update(
            {n: value for n, value in numbers.items() if math.isfinite(value)}
        )
    if not run.steps and run.trial is None:
        raise OraRLError(f"{path} holds no whole step.")
    if run.steps and min(run.steps) > 1:
        run.notes.append(f"{path} begins at step {min(run.steps)}: verl empties its log when a run resumes.")
    if beside(path).exists() and run.curve("groups/all_failed_fraction"):  # else they are an earlier run's
        groups = (_read_group(where, line) for where, line in _read_lines(beside(path), run.notes))
        run.groups = [group for group in groups if group.step in run.steps]
    return run


def _as_verls(line: Any) -> Any:
    """EasyR1 nests the parts of a metric's name, and has other names for some."""
    if not isinstance(line, dict):
        return line
    flat, nested = {}, list(line.items())
    for name, value in nested:
        if isinstance(value, dict):
            nested += [(f"{name}/{part}", inner) for part, inner in value.items()]
        else:
            flat[_FROM_EASYR1.get(name, name)] = value
    return {"step": flat.pop("step", None), "data": flat}


def _find_logs(folder: Path) -> Iterator[Path]:
    if (folder / RECORD).exists() or (folder / METRICS).exists():
        yield folder / METRICS
        return
    if (folder / EASYR1_LOG).exists():
        yield folder / EASYR1_LOG
        return
    for path in sorted(folder.iterdir()):
        if path.is_dir() and not path.is_symlink() and not path.name.startswith((".", *_OTHER_OUTPUTS)):
            yield from _find_logs(path)
        elif path.suffix == ".jsonl" and not path.name.endswith(SUFFIX):
            with path.open("rb") as file:
                start = file.read(200)
            if '"data"' in (text := start.decode(json.detect_encoding(start), "replace")) and '"step"' in text:
                yield path


def _read_lines(path: Path, notes: list[str]) -> Iterator[tuple[str, Any]]:
    """A run that was killed, or still runs, may end within a line or a character."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from None
    lines = content.decode(json.detect_encoding(content), "replace").rstrip("\0 \r\n").replace("\r\n", "\n")
    for number, line in enumerate(each := lines.replace("\r", "\n").split("\n"), 1):
        try:
            if line.strip():
                yield f"{path}, line {number}", json.loads(line.lstrip("\ufeff"))
        except (ValueError, RecursionError) as error:
            if number < len(each):
                raise OraRLError(f"{path}, line {number} is not valid JSON: {error}.") from None
            notes.append(f"{path} is cut off in line {number}, which is left out.")


def _read_group(where: str, line: Any) -> LoggedGroup:
    try:
        if (version := line[FORMAT_KEY]) == FORMAT:
            rows = [GroupRow(**row) for row in line["rows"]]
            return LoggedGroup(line["step"], line["task"], line["prompt"], rows)
    except (LookupError, TypeError) as error:
        raise OraRLError(f"{where} is not a group that orarl logged: {error!r}.") from None
    raise OraRLError(f"{where} has {FORMAT_KEY} {version}, but this orarl reads {FORMAT}. Upgrade it.")
