"""Parses the command line and hands over to a command."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

from orarl.errors import OraRLError


def main(argv: Sequence[str] | None = None) -> int:
    parser = _make_parser()
    # Overrides may stand on both sides of an option, which argparse's subcommands cannot parse.
    options, rest = parser.parse_known_args(argv)
    if unknown := [word for word in rest if word.startswith("-")]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    arguments = [*options.arguments, *rest]
    try:
        if options.command == "doctor":
            from orarl.cli.doctor import run_doctor

            return run_doctor(options.config_dir, options.config_name, arguments, options.samples)
        from orarl.cli.demo import run_demo

        run_demo(arguments)
    except OraRLError as error:
        print(f"orarl: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _make_parser() -> argparse.ArgumentParser:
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

    doctor = commands.add_parser(
        "doctor",
        help="check a training command without running it",
        description="Check versions, settings, batch sizes and oracles, with no GPU, Ray or model weights.",
    )
    doctor.add_argument("arguments", nargs="*", metavar="KEY=VALUE", help="the overrides of the training command")
    doctor.add_argument("--config-dir", "-cd", "--config-path", "-cp", metavar="DIR", help="the folder of a recipe")
    doctor.add_argument("--config-name", "-cn", metavar="NAME", help="the recipe")
    doctor.add_argument(
        "--samples", type=_count_or_all, default=1000, metavar="N|all", help="oracles to score (default: %(default)s)"
    )
    return parser


def _count_or_all(text: str) -> int | None:
    if text != "all" and not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, or all, not {text!r}")
    return None if text == "all" else int(text)
