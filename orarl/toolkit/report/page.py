"""Writes the report as one HTML file with no script, which loads nothing from elsewhere."""

import base64
import operator
import tempfile
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Any

from orarl.errors import OraRLError, import_extra
from orarl.toolkit.compare.trials import FINISHED
from orarl.toolkit.report.advice import FAULTS, advise
from orarl.toolkit.report.logs import Run
from orarl.toolkit.report.series import (
    NOTHING,
    Series,
    format_number,
    group_runs,
    tabulate_leads,
    tabulate_results,
    tabulate_teachers,
    tabulate_tokens,
)
from orarl.training.group_log import LoggedGroup

_MARK = b'<meta name="generator" content="orarl'


def write_report(runs: Sequence[Run], out: Path) -> None:
    """Write the report to `out`, where it replaces an earlier report but no other file."""
    import_extra("matplotlib", "report", "A report")
    environment = import_extra("jinja2", "report", "A report").Environment(autoescape=True, trim_blocks=True)
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    try:
        if out.exists() and _MARK not in out.read_bytes()[:1000]:
            raise OraRLError(f"{out} exists, and is no report of orarl. Move it, or choose another --out.")
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".orarl-") as folder:
            draft = Path(folder, out.name)
            draft.write_text(template.render(_describe(runs)), encoding="utf-8", errors="backslashreplace")
            draft.replace(out)
    except OSError as error:
        raise OraRLError(f"Cannot write {out}: {error.strerror}.") from None


def _describe(runs: Sequence[Run]) -> dict[str, Any]:
    all_series = group_runs(runs)
    trials = [(run, run.trial) for run in runs if run.trial is not None]
    return {
        "version": version("orarl"),
        "results": tabulate_results(all_series),
        "leads": tabulate_leads(all_series),
        "tokens": tabulate_tokens(all_series),
        "teachers": tabulate_teachers(all_series),
        "advice": [sentence.split("`") for sentence in advise(all_series)],
        "failures": [[t.name, t.status, t.error or NOTHING] for _, t in trials if t.status != FINISHED],
        "sweep": [
            [t.method, f"{t.rate:g}", format_number(run.after) if t.status == FINISHED else t.status]
            for run, t in trials
            if t.is_sweep
        ],
        "notes": [note for run in runs for note in run.notes],
        "charts": _draw(all_series),
        "punished": [
            _describe_groups(series) for series in all_series if series.mean("groups/all_failed_fraction") is not None
        ],
        "faults": [_describe_oracles(series) for series in all_series if series.total("orarl/groups")],
        "groups": [(series.name, group) for series in all_series for group in _pick_groups(series)],
        "logs": [str(run.path) for run in runs],
    }


def _draw(all_series: Sequence[Series]) -> dict[str, str]:
    # This module needs matplotlib, which is an extra.
    from orarl.toolkit.report.plots import SECONDS, TIMELINE, TOKENS, plot_curves, plot_stages

    validation = operator.attrgetter("validation")
    reward = operator.methodcaller("curve", "critic/score/mean")
    failed = operator.methodcaller("curve", "groups/all_failed_fraction")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # A name that the charts' font cannot draw is in the tables too.
        charts = {
            "validation": plot_curves(all_series, validation, "Validation score"),
            "validation_by_time": plot_curves(
                all_series, operator.attrgetter("timeline"), "Validation score", TIMELINE
            ),
            "validation_by_tokens": plot_curves(all_series, validation, "Validation score", TOKENS),
            "reward": plot_curves(all_series, reward, "Sampled reward"),
            "reward_by_time": plot_curves(all_series, reward, "Sampled reward", SECONDS),
            "reward_by_tokens": plot_curves(all_series, reward, "Sampled reward", TOKENS),
            "failed": plot_curves(all_series, failed, "Groups that all failed"),
            "teacher": plot_curves(all_series, operator.attrgetter("gap_to_teacher"), "KL to the teacher"),
            "stages": plot_stages(all_series),
        }
    return {name: base64.b64encode(svg).decode() for name, svg in charts.items() if svg}


def _describe_groups(series: Series) -> list[str]:
    shares = (
        series.mean("groups/all_failed_fraction"),
        series.share("groups/better_punished_by_plain_row", "groups/better_rollouts"),
        series.share("groups/better_punished", "groups/better_kept"),
    )
    return [series.name, *(format_number(share, ".1%") for share in shares)]


def _describe_oracles(series: Series) -> list[str]:
    faults = [series.total(f"orarl/oracles_{fault}") for fault in FAULTS]
    counts = (series.total("orarl/groups"), *faults, series.total("orarl/oracles_bare"))
    return [series.name, *(f"{count:,.0f}" for count in counts), format_number(series.mean("orarl/oracle_score_mean"))]


def _pick_groups(series: Series) -> list[LoggedGroup]:
    """Pick the first, the middle and the last logged group of one seed."""
    groups = next((run.groups for run in series.runs if run.groups), [])
    places = (0, (len(groups) - 1) // 2, len(groups) - 1)
    return [group for place, group in enumerate(groups) if place in places]
