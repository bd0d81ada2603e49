"""Draws the report's charts as SVG."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from orarl.toolkit.compare.methods import METHODS
from orarl.toolkit.report.logs import Run
from orarl.toolkit.report.series import Series

Curve = Callable[[Run], Mapping[Any, float]]


class Axis(NamedTuple):
    label: str
    spent: Curve  # what a run has spent by the end of each step


STEPS = Axis("Step", lambda run: {step: step for step in sorted(run.steps)})
SECONDS = Axis("Seconds of training", lambda run: run.seconds)
TIMELINE = Axis(SECONDS.label, lambda run: {second: second for second in run.timeline})  # for `Run.timeline` alone
TOKENS = Axis("Sampled tokens", lambda run: run.sampled_tokens)

_STAGES = {
    "gen": "Sampling",
    "old_log_prob": "Old log-probs",
    "ref": "Reference",
    "update_actor": "Update",
    "update_weights": "Sending weights",
}
# Colour-blind readers can tell these apart. The first seven are Okabe and Ito's, and the last is Tol's.
_COLOURS = ("#555555", "#009e73", "#cc79a7", "#0072b2", "#56b4e9", "#d55e00", "#e69f00", "#332288")
_DASHES = ("-", "--", ":")
_POINTS = 60  # A longer curve is averaged over this many windows.
_STYLE: Any = {"text.parse_math": False, "svg.hashsalt": "orarl", "font.size": 10, "legend.frameon": False}
_STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "axes.axisbelow": True, "grid.color": "#e8e8e8"}


@contextmanager
def canvas(width: float, height: float) -> Iterator[Figure]:
    with matplotlib.rc_context(_STYLE):
        yield Figure((width, height), layout="constrained")


def as_svg(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return file.getvalue()


def plot_curves(all_series: Sequence[Series], curve: Curve, label: str, axis: Axis = STEPS) -> bytes | None:
    with canvas(5.4, 3.6) as figure:
        lines = _draw_curves(figure.subplots(), all_series, curve, label, axis)
        if not lines:
            return None
        add_legend(figure, lines, columns=2)
        return as_svg(figure)


def _draw_curves(axes: Any, all_series: Sequence[Series], curve: Curve, label: str, axis: Axis) -> dict[str, Any]:
    """Draw each step's mean over the seeds, in a band from the lowest to the highest, as far as every seed reaches."""
    lines = {}
    # If each series is a different known method, a method has the same colour on every page.
    has_method_colours = len({series.method for series in all_series} & set(METHODS)) == len(all_series)
    for place, series in enumerate(all_series):
        runs = [run for run, _ in series.curves(curve) if axis.spent(run)]
        if not runs:
            continue
        points = [_thin(curve(run)) for run in runs]
        grid = np.unique(np.concatenate([steps for steps, _ in points]))
        shared = grid[(grid >= max(steps[0] for steps, _ in points)) & (grid <= min(steps[-1] for steps, _ in points))]
        grid = shared if len(shared) else grid
        values = np.array([np.interp(grid, steps, heights) for steps, heights in points])
        x = np.mean([np.interp(grid, list(spent), list(spent.values())) for spent in map(axis.spent, runs)], axis=0)
        number = list(METHODS).index(series.method or "") if has_method_colours else place
        colour = _COLOURS[number % len(_COLOURS)]
        dashes = _DASHES[number // len(_COLOURS) % len(_DASHES)]
        axes.fill_between(x, values.min(0), values.max(0), color=colour, alpha=0.15, linewidth=0)
        marker = "." if len(grid) < 10 else ""
        lines[series.name] = axes.plot(x, values.mean(0), dashes, color=colour, marker=marker)[0]
    axes.set(xlabel=axis.label, ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=axis.label != SECONDS.label))
    axes.grid(axis="y")
    return lines


def add_legend(figure: Figure, artists: Mapping[str, Any], columns: int) -> None:
    figure.legend(list(artists.values()), list(map(_shorten, artists)), loc="outside lower center", ncols=columns)


def plot_stages(all_series: Sequence[Series]) -> bytes | None:
    timed = [series for series in all_series if series.total("timing_s/step")]
    if not timed:
        return None
    whole = np.array([series.mean("timing_s/step") for series in timed])
    parts = {}
    for key, title in _STAGES.items():
        parts[title] = whole * [series.share(f"timing_s/{key}", "timing_s/step") for series in timed]
    parts["Other"] = np.maximum(whole - sum(parts.values()), 0)
    with canvas(10.8, 1.3 + 0.35 * len(timed)) as figure:
        axes = figure.subplots()
        left = np.zeros(len(timed))
        bars = {}
        for (title, seconds), colour in zip(parts.items(), reversed(_COLOURS[1:7]), strict=True):
            if seconds.any():
                bars[title] = axes.barh(range(len(timed)), seconds, 0.6, left, color=colour)
                left = left + seconds
        axes.set_yticks(range(len(timed)), [_shorten(series.name) for series in timed])
        axes.set(xlabel="Seconds in a mean step", ylim=(len(timed) - 0.5, -0.5))
        add_legend(figure, bars, columns=len(bars))
        return as_svg(figure)


def _thin(curve: Mapping[int, float]) -> tuple[Any, Any]:
    """Return a curve's steps and values. A long curve is averaged over windows."""
    points = np.array(list(curve.items()))
    steps, values = np.array([window.mean(0) for window in np.array_split(points, min(len(points), _POINTS))]).T
    return steps, values


def _shorten(name: str) -> str:
    name = "".join(character if character.isprintable() else " " for character in name)
    if len(name) > 34:
        name = name.replace(", rate ", ", ")
    return name if len(name) <= 34 else f"{name[:12]}\u2026{name[-21:]}"
