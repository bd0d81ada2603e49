"""Averages over runs that differ only in their seed, and makes the tables that the terminal and the page show."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy import stats

from orarl.toolkit.compare.methods import METHODS
from orarl.toolkit.compare.trials import FAILED, FINISHED, Trial
from orarl.toolkit.report.logs import Run
from orarl.training.group_log import EASYR1_LOG
from orarl.training.run_record import METRICS

_SEED = re.compile(r"(?:^|[-_./ ])seed[-_= ]?[0-9]+(?=$|[-_./ ])", re.IGNORECASE)
_NOT_OF_GRPO = ("orarl/groups", "opd/", "anchor/", "offline/", "imitation/")  # metrics of other methods
NOTHING = "\u2013"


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


class Table(NamedTuple):
    header: Sequence[str]
    rows: list[list[str]]


def tabulate_results(all_series: Sequence[Series]) -> Table:
    """Return each series' validation scores before and after training."""
    header = ("Method", "Runs", "Before", "After", "Over the seeds", "Against GRPO", "Seconds a step")
    baseline = find_baseline(all_series)
    return Table(header, [_describe_result(series, baseline) for series in all_series])


def tabulate_leads(all_series: Sequence[Series]) -> Table:
    """Return the lead of each row's series over each column's. It has no rows unless two series have scores."""
    scored = [series for series in all_series if series.finals]
    header = ["Lead over", *(series.name for series in scored)]
    if len(scored) < 2:
        return Table(header, [])
    return Table(header, [[series.name, *(_describe_lead(series, other) for other in scored)] for series in scored])


def tabulate_tokens(all_series: Sequence[Series]) -> Table:
    """Return the tokens that each series sampled in a whole run, and until it first had GRPO's last score."""
    header = ("Method", "Sampled tokens", "Steps to GRPO's last score", "Tokens to it", "Share of GRPO's")
    baseline = find_baseline(all_series)
    counted = [series for series in all_series if series.sampled_tokens]
    rows = [[series.name, f"{series.total_tokens:,.0f}", *_describe_reaching(series, baseline)] for series in counted]
    return Table(header, rows)


def tabulate_teachers(all_series: Sequence[Series]) -> Table:
    """Return the KL to the teacher in the first step that had one, and over the last tenth of those steps."""
    rows = []
    for series in all_series:
        if curves := [list(curve.values()) for _, curve in series.curves(lambda run: run.gap_to_teacher)]:
            first, last = fmean(c[0] for c in curves), fmean(fmean(c[-max(len(c) // 10, 1) :]) for c in curves)
            closed = format_number(1 - last / first if first > 0 else None, ".0%")
            judged = format_number(series.mean("opd/judged_fraction"), ".0%")
            rows.append([series.name, f"{fmean(map(len, curves)):.0f}", f"{first:.3f}", f"{last:.3f}", closed, judged])
    return Table(("Method", "Steps with a teacher", "KL at first", "KL at last", "Closed", "Tokens judged"), rows)


def describe_estimate(scores: Sequence[float], others: Sequence[float] = ()) -> str:
    """Return the seeds' mean with Student's 95% interval, or its lead over the `others` with Welch's."""
    text = f"{fmean(scores) - fmean(others):+.3f}" if others else f"{fmean(scores):.3f}"
    if min(len(scores), len(others or scores)) < 2:  # One seed gives no interval.
        return text
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # SciPy warns of seeds whose scores are equal.
        test = stats.ttest_ind(scores, others, equal_var=False) if others else stats.ttest_1samp(scores, 0)
        low, high = test.confidence_interval()
    return f"{text} \u00b1 {np.nan_to_num(high - low) / 2:.3f}"


def format_number(value: float | None, form: str = ".3f") -> str:
    return NOTHING if value is None else format(value, form)


def _describe_result(series: Series, baseline: Series | None) -> list[str]:
    states = ["failed" if run.trial and run.trial.status == FAILED else "unfinished" for run in series.left_out]
    count = ", ".join([str(len(series.runs)), *(f"{n} {state}" for state, n in sorted(Counter(states).items()))])
    starts = [run.validation[0] for run in series.runs if 0 in run.validation]
    before = format_number(_mean(starts))
    after = _describe_last_score(series)
    spread = f"{min(series.finals):.3f} to {max(series.finals):.3f}" if len(series.finals) > 1 else NOTHING
    seconds = format_number(series.mean("timing_s/step"), ".2f")
    return [series.name, count, before, after, spread, _describe_lead(series, baseline), seconds]


def _describe_last_score(series: Series) -> str:
    """Return the mean of the last scores, and say so if one is not finite or comes from before the last step."""
    broken = sum(run.last_validation is not None and run.after is None for run in series.runs)
    if not series.finals:
        return "not finite" if broken else NOTHING
    scored = [run for run in series.runs if run.after is not None]
    earlier = sorted({run.last_validation or 0 for run in scored if run.last_validation != max(run.steps)})
    text = describe_estimate(series.finals)
    text += f" at step {' or '.join(map(str, earlier))}" if earlier else ""
    return f"{text}, and {broken} not finite" if broken else text


def _describe_lead(series: Series, other: Series | None) -> str:
    if other is None or other is series or not series.finals:
        return NOTHING
    return describe_estimate(series.finals, other.finals)


def _describe_reaching(series: Series, baseline: Series | None) -> list[str]:
    if baseline is None or not series.finals:
        return [NOTHING, NOTHING, NOTHING]
    goal = fmean(baseline.finals)
    step = series.first_step_at(goal)
    if step is None:
        return ["not reached", NOTHING, NOTHING]
    tokens = series.tokens_to_reach(goal)
    grpo_tokens = baseline.tokens_to_reach(goal)
    share = tokens / grpo_tokens if tokens is not None and grpo_tokens else None
    return [str(step), format_number(tokens, ",.0f"), format_number(share, ".0%")]
