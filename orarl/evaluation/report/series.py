"""Gathers runs that differ only in their seed into series, and averages over them."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from orarl.evaluation.comparison.compared_methods import METHODS
from orarl.evaluation.comparison.trials import FINISHED, Trial
from orarl.evaluation.report.logs import Run
from orarl.training.group_log import EASYR1_LOG
from orarl.training.run_record import METRICS

_SEED = re.compile(r"(?:^|[-_./ ])seed[-_= ]?[0-9]+(?=$|[-_./ ])", re.IGNORECASE)
_NOT_OF_GRPO = ("orarl/groups", "opd/", "anchor/", "offline/", "imitation/")  # metrics of other methods


@dataclass(frozen=True)
class Series:
    name: str
    method: str | None  # None for the logs of a stock run, which do not show their settings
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

    @property
    def sampled_tokens(self) -> dict[int, float]:
        """Return the seeds' mean number of tokens sampled up to the end of each step."""
        return _mean_curve([run.sampled_tokens for run in self.runs])

    @property
    def total_tokens(self) -> float | None:
        """Return the mean over the seeds' whole runs, which under a time limit differ in their steps."""
        return _mean([max(spent.values()) for run in self.runs if (spent := run.sampled_tokens)])

    def first_step_at(self, score: float) -> int | None:
        """Return the first step at which the seeds' mean validation score is at least `score`."""
        curve = _mean_curve([run.validation for run in self.runs])
        return next((step for step, mean in curve.items() if mean >= score), None)

    def tokens_to_reach(self, score: float) -> float | None:
        """Return the tokens sampled until that step, or None if there is no such step or the logs do not say."""
        step = self.first_step_at(score)
        return None if step is None else self.sampled_tokens.get(step)


def group_runs(runs: Sequence[Run]) -> list[Series]:
    """Gather runs by a comparison's method, or else by their settings. A sweep's runs are left out."""
    places = [_place_of(run) for run in runs]
    root = Path(os.path.commonpath([place.parent for place in places]))
    comparisons = {_comparison_of(run, run.trial) for run in runs if run.trial}
    by_name: dict[str, Series] = {}
    experiments: dict[str, list[tuple[str, Run]]] = {}
    for run, place in zip(runs, places, strict=True):
        trial = run.trial
        if trial is None:
            name = place.relative_to(root).as_posix()
            # A stock run leaves no settings. Only the word `seed` in its path shows that it is one of several.
            experiment = run.record.experiment if run.record else _SEED.sub("", name)
            experiments.setdefault(experiment, []).append((name, run))
        elif not trial.is_sweep:
            name = METHODS[trial.method].title if trial.method in METHODS else trial.method
            name += _describe_rates(trial)
            if len(comparisons) > 1:
                name += f" ({_comparison_of(run, trial).name})"
            series = by_name.setdefault(name, Series(name, trial.method, [], []))
            members = series.runs if trial.status == FINISHED else series.left_out
            members.append(run)
    for seeds in experiments.values():
        names, first = [name for name, _ in seeds], seeds[0][1]
        method = first.record.method if first.record else None
        name = _name_series(names) or method or root.name
        name = f"{name} ({names[0]})" if name in by_name else name
        by_name[name] = Series(name, method, [run for _, run in seeds], [])
    order = {method: place for place, method in enumerate(METHODS)}
    return sorted(by_name.values(), key=lambda series: order.get(series.method or "", len(order)))


def _name_series(paths: Sequence[str]) -> str:
    """Return what the paths have in common. `qwen_s1` and `qwen_s12` give `qwen`, and one path is its own name."""
    words = [re.findall(r"[-_./ ]*[^-_./ ]+", _SEED.sub("", path)) for path in paths]
    return "".join(word for word in words[0] if all(word in others for others in words)).strip("-_./ ")


def _describe_rates(trial: Trial) -> str:
    rates = [trial.sft_rate, trial.rate] if trial.method == "sft_grpo" else [trial.rate]
    if all(rate is None for rate in rates):
        return ""
    return ", rate " + " then ".join("as given" if rate is None else f"{rate:g}" for rate in rates)


def find_baseline(all_series: Sequence[Series]) -> Series | None:
    """Return GRPO's series, if there is exactly one."""
    found = [series for series in all_series if series.finals and _is_grpo(series)]
    return found[0] if len(found) == 1 else None


def _is_grpo(series: Series) -> bool:
    if series.method is None:
        names = {name for run in series.runs for name in run.steps[max(run.steps)]}
        return "grpo" in series.name.lower() and not any(name.startswith(_NOT_OF_GRPO) for name in names)
    return series.method == "grpo"


def _mean_curve(curves: Sequence[Mapping[int, float]]) -> dict[int, float]:
    """Return the mean of the seeds' curves, at the steps that all of them have."""
    shared = [step for step in curves[0] if all(step in curve for curve in curves)] if curves else []
    return {step: fmean(curve[step] for curve in curves) for step in shared}


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def _place_of(run: Run) -> Path:
    """Return the path that names a run: its folder if the log has a standard name, and otherwise the log's own."""
    path = run.path.absolute()
    return path.parent if path.name in (METRICS, EASYR1_LOG) else path.with_suffix("")


def _comparison_of(run: Run, trial: Trial) -> Path:
    return run.path.absolute().parents[trial.name.count("/") + 1]
