"""Reads runs: verl's or EasyR1's file log, and beside it any sampled groups and the record of a comparison."""

import functools
import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from orarl.errors import OraRLError, excerpt
from orarl.integrations.verl_plugin.checkpoints import find_actor
from orarl.samples.readers import unreadable
from orarl.samples.sample import FORMAT_KEY, check_format
from orarl.toolkit.compare.trials import FIRST_STAGE, RECORD, Trial
from orarl.training import run_record
from orarl.training.group_log import EASYR1_LOG, FORMAT, SUFFIX, GroupRow, LoggedGroup, beside
from orarl.training.run_record import METRICS, VALIDATION_SCORE, RunRecord

_is_score = functools.cache(VALIDATION_SCORE.fullmatch)  # Every step has the same names.
_FROM_EASYR1 = {"val/reward_score": "val-core/all/reward/mean@1", "timing_s/old": "timing_s/old_log_prob"}
_TIMES = ("timing_s/imitation", "timing_s/step")
_LARGEST = 1e100  # Sums and squares of larger numbers could overflow.
_OTHER_OUTPUTS = ("previous-", "checkpoints", "answers")  # Folders whose names start with these hold no log.


@dataclass
class Run:
    """The curves are computed once, so they must not be read before all steps are there."""

    path: Path
    steps: dict[int, dict[str, float]] = field(default_factory=dict)  # the metrics of each step
    groups: list[LoggedGroup] = field(default_factory=list)
    trial: Trial | None = None
    record: RunRecord | None = None
    notes: list[str] = field(default_factory=list)
    first_stage_steps: int = 0  # These steps were a launch of their own, as SFT then GRPO had in format 1.
    imitation: dict[float, float] = field(default_factory=dict)  # the validation scores during it, by their second
    not_finite: dict[int, list[str]] = field(default_factory=dict)  # the metrics that were NaN or infinite, by step

    def curve(self, name: str) -> dict[int, float]:
        return {step: metrics[name] for step, metrics in sorted(self.steps.items()) if name in metrics}

    @functools.cached_property
    def validation(self) -> dict[int, float]:
        """Return each step's validation score, which is the mean of verl's core scores over the data sources."""
        curve = {}
        for step, metrics in sorted(self.steps.items()):
            scores = [value for name, value in metrics.items() if _is_score(name)]
            if scores and not self._has_broken_score(step):
                curve[step] = fmean(scores)
        return curve

    @property
    def after(self) -> float | None:
        """Return the last validation score that follows some training, unless a later one was not finite."""
        step = self.last_validation
        return None if step is None else self.validation.get(step)

    @functools.cached_property
    def last_validation(self) -> int | None:
        """Return the last step after the start at which the run validated, whatever the result."""
        return max([*self.validation, *filter(self._has_broken_score, self.not_finite)], default=0) or None

    def _has_broken_score(self, step: int) -> bool:
        return any(map(_is_score, self.not_finite.get(step, ())))

    @functools.cached_property
    def seconds(self) -> dict[int, float]:
        """Return the seconds of training up to the end of each step. The first step's include any imitation."""
        spent = {step: sum(m.get(name, 0.0) for name in _TIMES) for step, m in sorted(self.steps.items())}
        return dict(zip(spent, itertools.accumulate(spent.values()), strict=True))

    @functools.cached_property
    def timeline(self) -> dict[float, float]:
        """Return every validation score, in both stages, by the seconds of training before it."""
        seconds = self.seconds
        return dict(
            sorted([*self.imitation.items(), *((seconds[step], score) for step, score in self.validation.items())])
        )

    @functools.cached_property
    def sampled_tokens(self) -> dict[int, float]:
        """Return the tokens sampled for training up to the end of each step. It is empty if the log does not say."""
        spent = {}
        total = 0.0
        for step, metrics in sorted(self.steps.items()):
            if "response_length/mean" in metrics and not self._is_supervised(step):
                rollouts = _count_rollouts(metrics)
                if rollouts is None:
                    return {}
                total += rollouts * metrics["response_length/mean"]
            total += metrics.get("imitation/sampled_tokens", 0)
            spent[step] = total
        return spent if self.curve("response_length/mean") or self.curve("imitation/rows") else {}

    @property
    def gap_to_teacher(self) -> dict[int, float]:
        """Return each step's KL for each token: OPD's estimate from the sampled tokens, or else the anchor's."""
        return {step: -mean for step, mean in self.curve("opd/advantage_mean").items()} or self.curve("anchor/kl")

    def _is_supervised(self, step: int) -> bool:
        """Return whether the step is SFT's. In the logs of release 0.4.0 it has rollouts, which served only metrics."""
        return step <= self.first_stage_steps or (self.trial is not None and self.trial.method == "sft")


def _count_rollouts(metrics: dict[str, float]) -> float | None:
    """Return the number of a step's rollouts, which no host logs itself.

    For example, 600 tokens in all, with prompts of 10 tokens and responses of 40, make 12 rollouts.
    """
    if "orarl/rollouts_per_prompt" in metrics and "orarl/groups" in metrics:
        prompts = metrics["orarl/groups"] + metrics.get("orarl/groups_left_out", 0)
        return prompts * metrics["orarl/rollouts_per_prompt"]
    row_length = metrics.get("prompt_length/mean", 0) + metrics["response_length/mean"]
    if "perf/total_num_tokens" in metrics and metrics.get("prompt_length/mean") and row_length >= 1:
        return round(metrics["perf/total_num_tokens"] / row_length)
    return None


def find_runs(paths: Sequence[Path]) -> list[Run]:
    logs = []
    for path in paths:
        found = list(_find_logs(path)) if path.is_dir() else [path]
        if not found:
            raise OraRLError(f"{path} holds no log. Train with trainer.logger=[console,file], or name that log.")
        logs += found
    return [read_run(log) for log in {log.resolve(): log for log in logs}.values()]


def read_run(path: Path) -> Run:
    run = Run(path, trial=Trial.load(path.parent) if path.name == METRICS else None)
    run.record = RunRecord.load(path.with_suffix(run_record.SUFFIX))
    if run.trial is not None and not path.exists():  # The run failed before its first line.
        return run
    if run.trial is not None and (path.parent / FIRST_STAGE / RECORD).exists():
        first = read_run(path.parent / FIRST_STAGE / METRICS)
        run.steps.update(first.steps)
        run.notes += first.notes
        run.not_finite.update(first.not_finite)
        run.first_stage_steps = max(first.steps, default=0)
    for where, line in _read_lines(path, run.notes):
        line = _from_easyr1(line) if path.name == EASYR1_LOG else line
        if not (isinstance(line, dict) and type(line.get("step")) is int and isinstance(line.get("data"), dict)):
            raise OraRLError(f"{where} is not a line of verl's file log, with a `step` and `data`: {excerpt(line)}.")
        given = line["data"].items()
        numbers = {name: math.nan for name, value in given if value is None}  # verl writes NaN and infinity as null.
        numbers |= {name: value for name, value in given if type(value) in (int, float)}
        if "timing_s/step" in numbers.keys() & run.steps.get(line["step"], {}).keys():
            _forget_later_steps(run, line["step"])
        for name, value in {"step": line["step"], **numbers}.items():
            if _LARGEST < abs(value) < math.inf:
                raise OraRLError(f"{where}: its {name} is beyond {_LARGEST:g}, which no trainer logs.")
        finite = {name: value for name, value in numbers.items() if math.isfinite(value)}
        earlier = [name for name in run.not_finite.pop(line["step"], ()) if name not in finite]
        if names := [*earlier, *(name for name in numbers if name not in finite)]:
            run.not_finite[line["step"]] = names
        run.steps.setdefault(line["step"], {}).update(finite)
        if "imitation/seconds" in finite:
            of_the_stage = [name for name in finite if name.startswith("imitation/")]
            if scores := [finite[name] for name in of_the_stage if _is_score(name.removeprefix("imitation/"))]:
                run.imitation[finite["imitation/seconds"]] = fmean(scores)
    if not run.steps and run.trial is None:
        raise OraRLError(f"{path} holds no whole step.")
    if run.steps and min(run.steps) > 1:
        run.notes.append(f"{path} begins at step {min(run.steps)}, as a run does that resumed without its log.")
    if beside(path).exists() and run.curve("groups/all_failed_fraction"):  # Otherwise an earlier run left the file.
        groups = (_read_group(where, line) for where, line in _read_lines(beside(path), run.notes, True))
        run.groups = [group for group in groups if group.step in run.steps]
    return run


def _forget_later_steps(run: Run, step: int) -> None:
    """A step that is trained again shows a restart, whose model the earlier attempt's scores do not describe."""
    if (last := max(run.steps)) > step:
        run.notes.append(f"{run.path} starts again at step {step}, so its first attempt up to step {last} is left out.")
        for later in [number for number in run.steps if number >= step]:
            del run.steps[later]
            run.not_finite.pop(later, None)


def _from_easyr1(line: Any) -> Any:
    """Rewrite a line of EasyR1's log as verl's, with flat names and with verl's names where the two differ.

    `{"step": 1, "timing_s": {"old": 2}}` becomes `{"step": 1, "data": {"timing_s/old_log_prob": 2}}`.
    """
    if not isinstance(line, dict):
        return line
    flat = {}
    nested = list(line.items())
    while nested:
        name, value = nested.pop(0)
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
    if (actor := find_actor(str(folder))) and (record := RunRecord.load(actor / run_record.FILE)) and record.log:
        # The log lies elsewhere, where a later run may have replaced it.
        if RunRecord.load(Path(record.log).with_suffix(run_record.SUFFIX)) != record:
            raise OraRLError(f"{folder} logged to {record.log}, which is gone, or now belongs to another run.")
        yield Path(record.log)
        return
    for path in sorted(folder.iterdir()):
        if path.is_dir() and not path.is_symlink() and not path.name.startswith((".", *_OTHER_OUTPUTS)):
            yield from _find_logs(path)
        elif path.suffix == ".jsonl" and not path.name.endswith(SUFFIX):
            with path.open("rb") as file:
                start = file.read(200)
            text = start.decode(json.detect_encoding(start), "replace")
            if '"data"' in text and '"step"' in text:
                yield path


def _read_lines(path: Path, notes: list[str], may_have_gaps: bool = False) -> Iterator[tuple[str, Any]]:
    """Yield each line's place and JSON. The log of a killed or running run may end within a line or a character.

    The group log `may_have_gaps`, because its run goes on after a write that failed.
    """
    try:
        content = path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from None
    text = content.decode(json.detect_encoding(content), "replace")
    lines = re.split(r"\r\n?|\n", text.rstrip("\0 \r\n"))
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield f"{path}, line {number}", json.loads(line.lstrip("\ufeff"))
        except (ValueError, RecursionError) as error:
            if number < len(lines) and not may_have_gaps:
                raise OraRLError(f"{path}, line {number} is not valid JSON: {error}.") from None
            notes.append(f"{path} is cut off in line {number}, which is left out.")


def _read_group(where: str, line: Any) -> LoggedGroup:
    try:
        check_format(where, line[FORMAT_KEY], FORMAT)
        if any(type(value) is int and abs(value) > _LARGEST for row in line["rows"] for value in row.values()):
            raise OraRLError(f"{where} has a number beyond {_LARGEST:g}, which no trainer logs.")
        return LoggedGroup(line["step"], line["task"], line["prompt"], [GroupRow(**row) for row in line["rows"]])
    except (LookupError, TypeError, AttributeError) as error:
        raise OraRLError(f"{where} is not a group that orarl logged: {error!r}.") from None
