"""Runs `orarl doctor`, which prints a line for each check of a training command, up to the first that fails."""

import argparse
import os
import sys
import traceback
from collections.abc import Iterator
from typing import TextIO

from orarl.errors import MissingExtra, OraRLError
from orarl.integrations.installed_host import require_verl
from orarl.integrations.launch.local_run import quiet_verl


def run_doctor(options: argparse.Namespace) -> int:
    report = sys.stdout
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # a reward function that calls Ray must not start one
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    try:
        with quiet_verl():
            for verdict, text in _findings(options):
                _show(report, verdict, text)
    except Exception as error:  # verl, Hydra and the user's own files refuse bad input with every kind of error
        _show(report, "FAIL", _explain(error))
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            traceback.print_exc()
        return 1
    return 0


def _findings(options: argparse.Namespace) -> Iterator[tuple[str, str]]:
    require_verl("The doctor")
    from orarl.integrations.verl_plugin.startup import doctor

    yield from doctor.check_installation()
    if options.config_dir or options.config_name or options.arguments:
        config = doctor.compose_config(options.config_dir, options.config_name or "ppo_trainer", options.arguments)
        yield from doctor.check_run(config, options.samples)
        yield from doctor.check_gpu_packages(config)
    else:
        yield "warn", "No run was checked. To check one, add the overrides of its training command."


def _explain(error: BaseException) -> str:
    """Describe an error and its causes, because Hydra wraps what is wrong in an error that says only where."""
    text = str(error) if isinstance(error, OraRLError | MissingExtra) else f"{type(error).__name__}: {error}"
    cause = error.__cause__
    return text if cause is None or str(cause) in text else f"{text}\n{_explain(cause)}"


def _show(report: TextIO, verdict: str, text: str) -> None:
    print(f"{verdict:<6}" + text.replace("\n", "\n" + " " * 6), file=report, flush=True)
