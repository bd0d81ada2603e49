"""Parses the command line and hands over to a command."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

from orarl.errors import OraRLError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="orarl", description="Annotations as oracle rollouts, on stock verl.")
    parser.add_argument("--version", action="version", version=f"orarl {version('orarl')}")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser(
        "demo",
        usage="orarl demo [OUT_DIR] [KEY=VALUE ...]",
        help="train a small model on the CPU, through verl",
        description="Train SmolLM2-135M-Instruct on a generated temporal-grounding task, on the CPU, through verl.",
    )
    demo.add_argument(
        "arguments",
        nargs="*",
        metavar="[OUT_DIR] [KEY=VALUE ...]",
        help="the folder for the results (default: outputs/demo), then any of verl's overrides",
    )
    arguments = parser.parse_args(argv).arguments

    from orarl.cli.demo import run_demo

    try:
        run_demo(arguments)
    except OraRLError as error:
        print(f"orarl: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
