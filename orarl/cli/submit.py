"""Runs `orarl submit`, which sends a training command to a Ray cluster."""

import argparse

from orarl.integrations.launch.submitting import submit


def run_submit(options: argparse.Namespace) -> int:
    return submit(options.words, "orarl submit")
