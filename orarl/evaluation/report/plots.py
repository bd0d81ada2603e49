"""The report's charts, as SVG."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from orarl.evaluation.comparison.methods import METHODS
from orarl.evaluation.report.logs import Run
from orarl.evaluation.report.series import Series

Curve = Callable[[Run], Mapping[int, float]]

STAGES = {"gen": "Sampling", "old_log_prob": "Old log-probs", "ref": "Reference", "update_actor": "Update"}
STAGES |= {"update_weights": "Sending weights"}
# Okabe and Ito's, which colour-blind readers can tell apart.
_COLOURS = ("#555555", "#009e73", "#cc79a7", "#0072b2", "#56b4e9", "#d55e00", "#e69f00")
_POINTS = 60  # a longer curve is averaged over windows
_STYLE: Any = {
    **{"text.parse_math": False, "svg.hashsalt": "orarl", "font.size": 10, "legend.frameon": False},
    **{"axes.spines.top": False, "axes.spines.right": False, "axes.axisbelow": True, "grid.color": "#e8e8e8"},
}


@contextmanager
def canvas(width: float, height: float) -> Iterator[Figure]:
    with matplotlib.rc_context(_STYLE):
        yield Figure((width, height), layout="constrained")


def as_svg(figure: Figure) -> bytes:
    figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return file.getvalue()


def plot_curves(series: Sequence[Series], curve: Curve, label: str, by_time: bool = False) -> bytes | None:
    if not any(own.curves(curve) for own in series):
        return None
    with canvas(5.4, 3.6) as figure:
        add_legend(figure, draw_curves(figure.subplots(), series, curve, label, by_time), columns=2)
        return as_svg(figure)


def draw_curves(axes: Any, series: Sequence[Series], curve: Curve, label: str, by_time: bool) -> dict[str, Any]:
    """The mean over the seeds, in a band from the lowest to the highest, as far as all of them reach."""
    lines, methods = {}, [own.method for own in series]
    has_own_colours = len(set(methods) & set(METHODS)) == len(methods)  # a method then has the same on every page
    for place, own in enumerate(series):
        if not (points := [_thin(run, values, by_time) for run, values in own.curves(curve)]):
            continue
        grid = np.unique(np.concatenate([x for x, _ in points]))
        shared = grid[(grid >= max(x[0] for x, _ in points)) & (grid <= min(x[-1] for x, _ in points))]
        grid = shared if len(shared) else grid
        values = np.array([np.interp(grid, x, y) for x, y in points])
        number = list(METHODS).index(own.method or "") if has_own_colours else place
        colour, dashes = _COLOURS[number % len(_COLOURS)], ("-", "--", ":")[number // len(_COLOURS) % 3]
        axes.fill_between(grid, values.min(0), values.max(0), color=colour, alpha=0.15, linewidth=0)
        [lines[own.name]] = axes.plot(grid, values.mean(0), dashes, color=colour, marker="." * (len(grid) < 10))
    axes.set(xlabel="Seconds of training" if by_time else "Step", ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=not by_time))
    axes.grid(axis="y")
    return lines


def add_legend(figure: Figure, artists: Mapping[str, Any], columns: int) -> None:
    figure.legend(list(artists.values()), list(map(_shorten, artists)), loc="outside lower center", ncols=columns)


def plot_stages(series: Sequence[Series]) -> bytes | None:
    if not (timed := [own for own in series if own.total("timing_s/step")]):
        return None
    whole = np.array([own.mean("timing_s/step") for own in timed])
    parts = {t: whole * [own.share(f"timing_s/{key}", "timing_s/step") for own in timed] for key, t in STAGES.items()}
    parts["Other"] = np.maximum(whole - sum(parts.values()), 0)
    with canvas(10.8, 1.3 + 0.35 * len(timed)) as figure:
        axes, left, bars = figure.subplots(), np.zeros(len(timed)), {}
        for (title, seconds), colour in zip(parts.items(), _COLOURS[:0:-1], strict=True):
            if seconds.any():
                bars[title] = axes.barh(range(len(timed)), seconds, 0.6, left, color=colour)
                left = left + seconds
        axes.set_yticks(range(len(timed)), [_shorten(own.name) for own in timed])
        axes.set(xlabel="Seconds in a mean step", ylim=(len(timed) - 0.5, -0.5))
        add_legend(figure, bars, columns=len(bars))
        return as_svg(figure)


def _thin(run: Run, curve: Mapping[int, float], by_time: bool) -> tuple[Any, Any]:
    seconds = run.seconds
    points = np.array([(seconds[step] if by_time else step, value) for step, value in curve.items()])
    x, y = np.array([window.mean(0) for window in np.array_split(points, min(len(points), _POINTS))]).T
    return x, y


def _shorten(name: str) -> str:
    name = "".join(character if character.isprintable() else " " for character in name)
    return name if len(name) <= 34 else f"{name[:12]}\u2026{name[-21:]}"
