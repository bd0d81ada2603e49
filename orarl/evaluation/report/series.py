"""Runs that differ only in their seed, and their figures."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from orarl.evaluation.comparison.methods import METHODS
from orarl.evaluation.comparison.trials import FAILED, FINISHED, METRICS
from orarl.evaluation.report.logs import Run
from orarl.training.group_log import EASYR1_LOG

RESULT_COLUMNS = ("Method", "Runs", "Before", "After", "Over the seeds", "Against GRPO", "Seconds a step")
NOTHING = "\u2013"
_SEED = re.compile(r"(?:^|[-_./ ])(?:seed[-_= ]?|s)[0-9]+(?=$|[-_./ ])", re.IGNORECASE)


@dataclass(frozen=True)
class Series:
    name: str
    method: str | None  # known in a comparison
    runs: list[Run]  # without those that failed, or have not finished
    others: list[Run]

    def mean(self, metric: str) -> float | None:
        """Over steps and seeds."""
        return _mean([value for run in self.runs for value in run.curve(metric).values()])

    def total(self, metric: str) -> float:
        return sum(value for run in self.runs for value in run.curve(metric).values())

    def share(self, part: str, whole: str) -> float | None:
        return self.total(part) / self.total(whole) if self.total(whole) else None

    def curves(self, of_run: Callable[[Run], Mapping[int, float]]) -> list[tuple[Run, Mapping[int, float]]]:
        return [(run, curve) for run in self.runs if (curve := of_run(run))]

    @property
    def finals(self) -> list[float]:
        return [run.after for run in self.runs if run.after is not None]


def group_runs(runs: Sequence[Run]) -> list[Series]:
    """By a comparison's method, or else by the log's path without its seed. A sweep's runs are in none."""
    places = [
        (run.path.parent if run.path.name in (METRICS, EASYR1_LOG) else run.path.with_suffix("")).absolute()
        for run in runs
    ]
    root = Path(os.path.commonpath([place.parent for place in places]))
    comparisons = {_comparison_of(run) for run in runs if run.trial}
    series: dict[str, Series] = {}
    for run, place in zip(runs, places, strict=True):
        name = _SEED.sub("", place.relative_to(root).as_posix()).strip("-_./ ") or root.name
        if trial := run.trial:
            title = METHODS[trial.method].title if trial.method in METHODS else trial.method
            name = title + ("" if trial.rate is None else f", rate {trial.rate:g}")
            name += f" ({_comparison_of(run).name})" * (len(comparisons) > 1)
        if trial is None or not trial.is_sweep:
            own = series.setdefault(name, Series(name, trial.method if trial else None, [], []))
            (own.runs if trial is None or trial.status == FINISHED else own.others).append(run)
    order = {method: place for place, method in enumerate(METHODS)}
    return sorted(series.values(), key=lambda own: order.get(own.method or "", len(order)))


def describe_results(series: Sequence[Series]) -> list[list[str]]:
    """Rows under `RESULT_COLUMNS`, of the validation score."""
    baseline, rows = find_baseline(series), []
    for own in series:
        failed = sum(run.trial is not None and run.trial.status == FAILED for run in own.others)
        count = f"{len(own.runs)}" + f", {failed} failed" * bool(failed)
        count += f", {len(own.others) - failed} unfinished" * (len(own.others) > failed)
        before, after = _mean([run.validation[0] for run in own.runs if 0 in run.validation]), _mean(own.finals)
        extent = f"{min(own.finals):.3f} to {max(own.finals):.3f}" if len(own.finals) > 1 else NOTHING
        lead = None if baseline in (None, own) or after is None else after - fmean(baseline.finals if baseline else ())
        cells = figure(before), figure(after), extent, figure(lead, "+.3f"), figure(own.mean("timing_s/step"), ".2f")
        rows.append([own.name, count, *cells])
    return rows


def find_baseline(series: Sequence[Series]) -> Series | None:
    """GRPO's, if there is just one."""
    found = [
        own for own in series if own.finals and (own.method == "grpo" if own.method else "grpo" in own.name.lower())
    ]
    return found[0] if len(found) == 1 else None


def figure(value: float | None, form: str = ".3f") -> str:
    return NOTHING if value is None else format(value, form)


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def _comparison_of(run: Run) -> Path:
    return run.path.absolute().parents[run.trial.name.count("/") + 1 if run.trial else 0]
