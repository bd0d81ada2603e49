"""Runs `orarl compare` and `orarl report`, and prints what they found."""

import argparse
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from orarl.cli.terminal import show, table
from orarl.errors import OraRLError, import_extra
from orarl.integrations.installed_host import require_verl
from orarl.integrations.launch.local_run import Launch, interruptible, quiet_verl
from orarl.toolkit.compare.running import Start, locked, run_trials
from orarl.toolkit.compare.schedule import Rates, Schedule
from orarl.toolkit.compare.trials import FAILED, FINISHED, LOG, Trial
from orarl.toolkit.report.logs import find_runs, read_run
from orarl.toolkit.report.page import write_report
from orarl.toolkit.report.series import (
    Series,
    group_runs,
    tabulate_leads,
    tabulate_results,
    tabulate_teachers,
    tabulate_tokens,
)
from orarl.training.run_record import METRICS

_OVERRIDE = re.compile(r"[+~]*[\w.]+=")


def run_report(options: argparse.Namespace) -> int:
    write_report(find_runs(options.runs), options.out)
    show([f"Wrote {options.out}."])
    return 0


def run_compare(options: argparse.Namespace) -> int:
    require_verl("Comparing methods")
    import_extra("matplotlib", "report", "The comparison's report")
    with quiet_verl():
        schedule = _make_schedule(options)
    if schedule.notes:
        show(schedule.notes, sys.stderr)
    out = options.out.resolve()
    start = _choose_start(options)

    with locked(out), interruptible():
        sweep: list[Trial] = []
        rates: dict[str, float | None] = {}
        for methods in schedule.rounds():
            tried = [trial for method in methods for trial in schedule.sweep(method, rates)]
            run_trials(tried, out, start, options.jobs)
            rates |= _choose_rates(schedule, methods, tried, out)
            sweep += tried
        trials = schedule.results(rates)
        run_trials(trials, out, start, options.jobs)
        runs = find_runs([out / trial.name for trial in (*sweep, *trials)])
        write_report(runs, out / "report.html")

    failed = [trial for trial in (*sweep, *trials) if trial.status == FAILED]
    lines = [f"{trial.name} failed. {trial.error}\n  Its log is {out / trial.name / LOG}." for trial in failed]
    show([*_describe_results(group_runs(runs)), *lines, f"Wrote {out / 'report.html'}."])
    return 1 if failed else 0


def _make_schedule(options: argparse.Namespace) -> Schedule:
    shared_rates = [rate for method, rate in options.lrs if method is None]
    own_rates: dict[str, list[float]] = {}
    for method, rate in options.lrs:
        if method is not None:
            own_rates.setdefault(method, []).append(rate)
    return Schedule(
        config_dir=os.path.abspath(options.config_dir) if options.config_dir else None,
        config_name=options.config_name,
        overrides=options.arguments,
        methods=options.methods or (),
        seeds=options.seeds,
        rates=shared_rates,
        own_rates=own_rates,
        test_files=_check_test_files(options.test, is_local=options.address is None),
        sft_share=options.sft_share,
        seconds=options.seconds,
    )


def _check_test_files(names: Sequence[str], is_local: bool) -> Sequence[str]:
    """Raise now for a name that verl would only try to read after the sweep. A cluster has its own files."""
    for name in names:
        if os.path.isfile(os.path.expanduser(name)):
            continue
        if _OVERRIDE.match(name):
            raise OraRLError(f"--test takes files, but {name} is an override. Put it before --test.")
        if is_local:
            raise OraRLError(f"--test names {name}, which is not a file.")
    return names


def _describe_results(all_series: Sequence[Series]) -> Iterator[str]:
    tables = [tabulate_results(all_series), tabulate_teachers(all_series), tabulate_tokens(all_series)]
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


def _choose_rates(schedule: Schedule, methods: Sequence[str], sweep: Sequence[Trial], out: Path) -> Rates:
    """Return each method's rate with the best last validation. A method whose whole sweep failed is left out."""
    rates: dict[str, float | None] = {}
    for method in methods:
        candidates = schedule.rates_of(method)
        if len(candidates) < 2:
            rates[method] = candidates[0] if candidates else None
            continue
        finished = [trial for trial in sweep if trial.method == method and trial.status == FINISHED]
        scores = {trial.rate: read_run(out / trial.name / METRICS).after or 0 for trial in finished}
        if scores:
            rates[method] = best = max(scores, key=scores.__getitem__)
            message = f"{method} does best at the learning rate {best:g}."
            if best in (min(candidates), max(candidates)):
                message += " That is at an end of --lrs, so a better one may lie beyond."
        else:
            message = f"{method} is left out, because no run of its sweep finished."
        show([message], sys.stderr)
    return rates
