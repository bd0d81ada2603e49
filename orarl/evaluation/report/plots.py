"""Draws the report's charts as SVG."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from orarl.evaluation.comparison.compared_methods import METHODS
from orarl.evaluation.report.logs import Run
from orarl.evaluation.report.series import Series

Curve = Callable[[Run], Mapping[int, float]]

_STAGES = {
    "gen": "Sampling",
    "old_log_prob": "Old log-probs",
    "ref": "Reference",
    "update_actor": "Update",
    "update_weights": "Sending weights",
}
# Colour-blind readers can tell these apart. They are Okabe and Ito's.
_COLOURS = ("#555555", "#009e73", "#cc79a7", "#0072b2", "#56b4e9", "#d55e00", "#e69f00")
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


def plot_curves(all_series: Sequence[Series], curve: Curve, label: str, by_time: bool = False) -> bytes | None:
    if not any(series.curves(curve) for series in all_series):
        return None
    with canvas(5.4, 3.6) as figure:
        add_legend(figure, draw_curves(figure.subplots(), all_series, curve, label, by_time), columns=2)
        return as_svg(figure)


def draw_curves(axes: Any, all_series: Sequence[Series], curve: Curve, label: str, by_time: bool) -> dict[str, Any]:
    """Draw the mean over the seeds, in a band from the lowest to the highest, as far as every seed reaches."""
    lines = {}
    # If each series is a different known method, a method has the same colour on every page.
    has_method_colours = len({series.method for series in all_series} & set(METHODS)) == len(all_series)
    for place, series in enumerate(all_series):
        points = [_thin(run, values, by_time) for run, values in series.curves(curve)]
        if not points:
            continue
        grid = np.unique(np.concatenate([x for x, _ in points]))
        shared = grid[(grid >= max(x[0] for x, _ in points)) & (grid <= min(x[-1] for x, _ in points))]
        grid = shared if len(shared) else grid
        values = np.array([np.interp(grid, x, y) for x, y in points])
        number = list(METHODS).index(series.method or "") if has_method_colours else place
        colour = _COLOURS[number % len(_COLOURS)]
        dashes = _DASHES[number // len(_COLOURS) % len(_DASHES)]
        axes.fill_between(grid, values.min(0), values.max(0), color=colour, alpha=0.15, linewidth=0)
        marker = "." if len(grid) < 10 else ""
        lines[series.name] = axes.plot(grid, values.mean(0), dashes, color=colour, marker=marker)[0]
    axes.set(xlabel="Seconds of training" if by_time else "Step", ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=not by_time))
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
        for (title, seconds), colour in zip(parts.items(), reversed(_COLOURS[1:]), strict=True):
            if seconds.any():
                bars[title] = axes.barh(range(len(timed)), seconds, 0.6, left, color=colour)
                left = left + seconds
        axes.set_yticks(range(len(timed)), [_shorten(series.name) for series in timed])
        axes.set(xlabel="Seconds in a mean step", ylim=(len(timed) - 0.5, -0.5))
        add_legend(figure, bars, columns=len(bars))
        return as_svg(figure)


def _thin(run: Run, curve: Mapping[int, float], by_time: bool) -> tuple[Any, Any]:
    """Return a curve's x and y values. A long curve is averaged over windows."""
    seconds = run.seconds
    points = np.array([(seconds[step] if by_time else step, value) for step, value in curve.items()])
    x, y = np.array([window.mean(0) for window in np.array_split(points, min(len(points), _POINTS))]).T
    return x, y


def _shorten(name: str) -> str:
    name = "".join(character if character.isprintable() else " " for character in name)
    return name if len(name) <= 34 else f"{name[:12]}\u2026{name[-21:]}"
