"""Runs `orarl compare` and `orarl report`, and prints what they found."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from orarl.cli.terminal import show, table
from orarl.errors import import_extra
from orarl.evaluation.comparison.running import Start, locked, run_trials
from orarl.evaluation.comparison.schedule import Schedule
from orarl.evaluation.comparison.trials import FAILED, FINISHED, LOG, METRICS, Trial
from orarl.evaluation.report.logs import find_runs, read_run
from orarl.evaluation.report.page import write_report
from orarl.evaluation.report.series import Series, group_runs
from orarl.evaluation.report.tables import tabulate_leads, tabulate_results, tabulate_tokens
from orarl.integrations.installed_host import require_verl
from orarl.integrations.launch.local_run import Launch, interruptible, quiet_verl


def run_report(options: argparse.Namespace) -> int:
    write_report(find_runs(options.runs), options.out)
    show([f"Wrote {options.out}."])
    return 0


def run_compare(options: argparse.Namespace) -> int:
    require_verl("Comparing methods")
    import_extra("matplotlib", "report", "The comparison's report")
    folder = os.path.abspath(options.config_dir) if options.config_dir else None
    with quiet_verl():
        schedule = Schedule(folder, options.config_name, options.arguments, options.methods, options.seeds, options.lrs)
    out = options.out.resolve()
    start = _choose_start(options)

    with locked(out), interruptible():
        sweep = schedule.sweep()
        run_trials(sweep, out, start, options.jobs)
        trials = schedule.results(_choose_rates(schedule, sweep, out))
        run_trials(trials, out, start, options.jobs)
        runs = find_runs([out / trial.name for trial in (*sweep, *trials)])
        write_report(runs, out / "report.html")

    failed = [trial for trial in (*sweep, *trials) if trial.status == FAILED]
    lines = [f"{trial.name} failed. {trial.error}\n  Its log is {out / trial.name / LOG}." for trial in failed]
    show([*_describe_results(group_runs(runs)), *lines, f"Wrote {out / 'report.html'}."])
    return 1 if failed else 0


def _describe_results(all_series: Sequence[Series]) -> Iterator[str]:
    tables = [tabulate_results(all_series), tabulate_tokens(all_series)]
    if len(all_series) > 2:  # With two, the first table already has the lead.
        tables.insert(1, tabulate_leads(all_series))
    for header, rows in tables:
        if rows:
            yield from table(header, rows)
            yield ""


def _choose_start(options: argparse.Namespace) -> Start:
    if options.address is None:
        return lambda arguments, log, _: Launch(arguments, log, os.environ)
    from orarl.integrations.launch.ray_jobs import Cluster

    return Cluster(options.address, options.runtime_env_json).start


def _choose_rates(schedule: Schedule, sweep: Sequence[Trial], out: Path) -> dict[str, float | None]:
    """Return each method's rate with the best last validation. A method whose whole sweep failed is left out."""
    if not sweep:
        return dict.fromkeys(schedule.methods, schedule.rates[0] if schedule.rates else None)
    rates: dict[str, float | None] = {}
    for method in schedule.methods:
        finished = [trial for trial in sweep if trial.method == method and trial.status == FINISHED]
        scores = {trial.rate: read_run(out / trial.name / METRICS).after or 0 for trial in finished}
        if scores:
            rates[method] = best = max(scores, key=scores.__getitem__)
            message = f"{method} does best at the learning rate {best:g}."
            if best in (min(schedule.rates), max(schedule.rates)):
                message += " That is at an end of --lrs, so a better one may lie beyond."
            show([message], sys.stderr)
    return rates
