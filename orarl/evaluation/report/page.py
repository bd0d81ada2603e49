"""The report: one HTML file with no script, which loads nothing from elsewhere."""

import base64
import contextlib
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Any

from orarl.errors import OraRLError, import_extra
from orarl.evaluation.comparison.trials import FINISHED
from orarl.evaluation.report.advice import advise
from orarl.evaluation.report.logs import SAMPLED_REWARD, Run
from orarl.evaluation.report.series import NOTHING, RESULT_COLUMNS, Series, describe_results, figure, group_runs
from orarl.training.group_log import LoggedGroup

_MARK = b'<meta name="generator" content="orarl'
_FAULTS = ("missing", "too_long", "rejected", "beaten")
_GROUPS_SHOWN = 3


def write_report(runs: Sequence[Run], out: Path) -> None:
    """It replaces an earlier report, and no other file."""
    import_extra("matplotlib", "report", "A report")
    environment = import_extra("jinja2", "report", "A report").Environment(autoescape=True, trim_blocks=True)
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    draft = out.with_name(f".{out.name}.draft")
    try:
        if out.exists() and _MARK not in out.read_bytes()[:1000]:
            raise OraRLError(f"{out} exists, and is no report of orarl. Move it, or choose another --out.")
        out.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(template.render(_describe(runs)), encoding="utf-8", errors="backslashreplace")
        draft.replace(out)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise OraRLError(f"Cannot write {out}: {error.strerror}.") from None


def _describe(runs: Sequence[Run]) -> dict[str, Any]:
    series = group_runs(runs)
    trials = [(run, run.trial) for run in runs if run.trial is not None]
    return {
        "version": version("orarl"),
        "result_columns": RESULT_COLUMNS,
        "results": describe_results(series),
        "advice": [sentence.split("`") for sentence in advise(series)],
        "failures": [[t.name, t.status, t.error or NOTHING] for _, t in trials if t.status != FINISHED],
        "sweep": [
            [t.method, f"{t.rate:g}", figure(run.after) if t.status == FINISHED else t.status]
            for run, t in trials
            if t.is_sweep
        ],
        "notes": [note for run in runs for note in run.notes],
        "charts": _draw(series),
        "punished": [_describe_groups(own) for own in series if own.mean("groups/all_failed_fraction") is not None],
        "faults": [_describe_oracles(own) for own in series if own.total("orarl/groups")],
        "groups": [(own.name, group) for own in series for group in _pick_groups(own)],
        "logs": [str(run.path) for run in runs],
    }


def _draw(series: Sequence[Series]) -> dict[str, str]:
    from orarl.evaluation.report.plots import plot_curves, plot_stages

    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "Glyph"
        )  # a name in a script that the charts' font lacks is in the tables too
        charts = {
            "validation": plot_curves(series, lambda run: run.validation, "Validation score"),
            "validation_by_time": plot_curves(series, lambda run: run.validation, "Validation score", by_time=True),
            "reward": plot_curves(series, lambda run: run.curve(SAMPLED_REWARD), "Sampled reward"),
            "reward_by_time": plot_curves(
                series, lambda run: run.curve(SAMPLED_REWARD), "Sampled reward", by_time=True
            ),
            "failed": plot_curves(
                series, lambda run: run.curve("groups/all_failed_fraction"), "Groups that all failed"
            ),
            "stages": plot_stages(series),
        }
    return {name: base64.b64encode(svg).decode() for name, svg in charts.items() if svg}


def _describe_groups(own: Series) -> list[str]:
    shares = (
        own.mean("groups/all_failed_fraction"),
        own.share("groups/better_punished_by_plain_row", "groups/better_rollouts"),
        own.share("groups/better_punished", "groups/better_kept"),
    )
    return [own.name, *(figure(share, ".1%") for share in shares)]


def _describe_oracles(own: Series) -> list[str]:
    counts = (own.total("orarl/groups"), *(own.total(f"orarl/oracles_{fault}") for fault in _FAULTS))
    return [own.name, *(f"{count:,.0f}" for count in counts), figure(own.mean("orarl/oracle_score_mean"))]


def _pick_groups(own: Series) -> list[LoggedGroup]:
    """From the start, the middle and the end of one seed."""
    groups = next((run.groups for run in own.runs if run.groups), [])
    places = {number * (len(groups) - 1) // (_GROUPS_SHOWN - 1) for number in range(_GROUPS_SHOWN)}
    return [group for place, group in enumerate(groups) if place in places]
