"""Gathers runs that differ only in their seed into series, and computes their results."""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from orarl.evaluation.comparison.compared_methods import METHODS
from orarl.evaluation.comparison.trials import FAILED, FINISHED, METRICS, Trial
from orarl.evaluation.report.logs import Run
from orarl.training.group_log import EASYR1_LOG

RESULT_COLUMNS = ("Method", "Runs", "Before", "After", "Over the seeds", "Against GRPO", "Seconds a step")
NOTHING = "\u2013"
_SEED = re.compile(r"(?:^|[-_./ ])(?:seed[-_= ]?|s)[0-9]+(?=$|[-_./ ])", re.IGNORECASE)


@dataclass(frozen=True)
class Series:
    name: str
    method: str | None  # It is known only in a comparison.
    runs: list[Run]  # the runs that count
    left_out: list[Run]  # the runs that failed or have not finished

    def mean(self, metric: str) -> float | None:
        """Return the mean of a metric over all steps and seeds."""
        return _mean([value for run in self.runs for value in run.curve(metric).values()])

    def total(self, metric: str) -> float:
        return sum(value for run in self.runs for value in run.curve(metric).values())

    def share(self, part: str, whole: str) -> float | None:
        return self.total(part) / self.total(whole) if self.total(whole) else None

    def curves(self, of_run: Callable[[Run], Mapping[int, float]]) -> list[tuple[Run, Mapping[int, float]]]:
        return [(run, curve) for run in self.runs if (curve := of_run(run))]

    @property
    def finals(self) -> list[float]:
        """Return each seed's last validation score."""
        return [run.after for run in self.runs if run.after is not None]


def group_runs(runs: Sequence[Run]) -> list[Series]:
    """Gather runs by a comparison's method, or else by their path without its seed. A sweep's runs are left out.

    `out/grpo-seed0.jsonl`, `out/grpo-seed1.jsonl` and `out/orarl/s0/metrics.jsonl` give the series `grpo` and `orarl`.
    """
    places = [_place_of(run) for run in runs]
    root = Path(os.path.commonpath([place.parent for place in places]))
    comparisons = {_comparison_of(run, run.trial) for run in runs if run.trial}
    by_name: dict[str, Series] = {}
    for run, place in zip(runs, places, strict=True):
        trial = run.trial
        if trial is None:
            name = _SEED.sub("", place.relative_to(root).as_posix()).strip("-_./ ") or root.name
            by_name.setdefault(name, Series(name, None, [], [])).runs.append(run)
        elif not trial.is_sweep:
            name = METHODS[trial.method].title if trial.method in METHODS else trial.method
            if trial.rate is not None:
                name += f", rate {trial.rate:g}"
            if len(comparisons) > 1:
                name += f" ({_comparison_of(run, trial).name})"
            series = by_name.setdefault(name, Series(name, trial.method, [], []))
            members = series.runs if trial.status == FINISHED else series.left_out
            members.append(run)
    order = {method: place for place, method in enumerate(METHODS)}
    return sorted(by_name.values(), key=lambda series: order.get(series.method or "", len(order)))


def describe_results(all_series: Sequence[Series]) -> list[list[str]]:
    """Return the table of validation scores, whose columns are `RESULT_COLUMNS`."""
    baseline = find_baseline(all_series)
    return [_describe_result(series, baseline) for series in all_series]


def _describe_result(series: Series, baseline: Series | None) -> list[str]:
    states = ["failed" if run.trial and run.trial.status == FAILED else "unfinished" for run in series.left_out]
    count = ", ".join([str(len(series.runs)), *(f"{n} {state}" for state, n in sorted(Counter(states).items()))])
    before = format_number(_mean([run.validation[0] for run in series.runs if 0 in run.validation]))
    after = format_number(_mean(series.finals))
    spread = f"{min(series.finals):.3f} to {max(series.finals):.3f}" if len(series.finals) > 1 else NOTHING
    lead = NOTHING
    if series.finals and baseline is not None and baseline is not series:
        lead = f"{fmean(series.finals) - fmean(baseline.finals):+.3f}"
    return [series.name, count, before, after, spread, lead, format_number(series.mean("timing_s/step"), ".2f")]


def find_baseline(all_series: Sequence[Series]) -> Series | None:
    """Return GRPO's series, if there is exactly one."""
    found = [series for series in all_series if series.finals and "grpo" in (series.method or series.name.lower())]
    return found[0] if len(found) == 1 else None


def format_number(value: float | None, form: str = ".3f") -> str:
    return NOTHING if value is None else format(value, form)


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def _place_of(run: Run) -> Path:
    """Return the path that names a run: its folder if the log has a standard name, and otherwise the log's own."""
    path = run.path.absolute()
    return path.parent if path.name in (METRICS, EASYR1_LOG) else path.with_suffix("")


def _comparison_of(run: Run, trial: Trial) -> Path:
    return run.path.absolute().parents[trial.name.count("/") + 1]
