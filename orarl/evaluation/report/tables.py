"""Makes the tables of results, which both the terminal and the page show."""

import warnings
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy import stats

from orarl.evaluation.comparison.trials import FAILED
from orarl.evaluation.report.series import Series, find_baseline

NOTHING = "\u2013"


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
    before = f"{fmean(starts):.3f}" if starts else NOTHING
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
