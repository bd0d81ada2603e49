"""Parses the command line and hands over to a command."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from orarl.cli.arguments import add_model_flags, add_recipe_flags, count_or_all
from orarl.cli.data_arguments import add_data_commands
from orarl.cli.evaluation_arguments import add_evaluation_commands
from orarl.cli.terminal import show
from orarl.errors import MissingExtra, OraRLError

# Each is imported only when it runs, since some load torch.
_COMMANDS = {
    "demo": ("demo", "run_demo"),
    "doctor": ("doctor", "run_doctor"),
    "prepare": ("data", "run_prepare"),
    "check": ("data", "run_check"),
    "teacher": ("teacher", "run_generate"),
    "eval": ("evaluate", "run_eval"),
    "compare": ("compare", "run_compare"),
    "report": ("compare", "run_report"),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = _make_parser()
    # Overrides may stand on both sides of an option, which argparse's subcommands cannot parse.
    options, rest = parser.parse_known_args(argv)
    if unknown := [word for word in rest if word.startswith("-") or not hasattr(options, "arguments")]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    options.arguments = [*getattr(options, "arguments", ()), *rest]
    module, function = _COMMANDS[getattr(options, "action", options.command)]
    try:
        return int(getattr(importlib.import_module(f"orarl.cli.{module}"), function)(options))
    except (OraRLError, MissingExtra) as error:
        show([f"orarl: {error}"], sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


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
    add_recipe_flags(doctor.add_argument)
    doctor.add_argument(
        "--samples", type=count_or_all, default=1000, metavar="N|all", help="oracles to score (default: %(default)s)"
    )
    add_data_commands(commands.add_parser("data", help="prepare annotations for training, or check a data set"))
    add_evaluation_commands(commands)
    _add_teacher(commands.add_parser("teacher", help="write a teacher's answers as demonstrations"))
    return parser


def _add_teacher(parser: argparse.ArgumentParser) -> None:
    add = (
        parser.add_subparsers(required=True)
        .add_parser(
            "generate",
            help="write a teacher's greedy answers",
            description="Write a teacher's greedy answers for algorithm.orarl.offline.path. After an interruption, the "
            "same command goes on where it stopped.",
        )
        .add_argument
    )
    add("--teacher", required=True, metavar="MODEL", help="a Hugging Face name or folder")
    add("--data", required=True, nargs="+", type=Path, metavar="FILE", help="prompts: Parquet, JSON Lines, JSON or CSV")
    add("--out", required=True, type=Path, metavar="FILE.jsonl", help="never overwritten")
    add("--prompt-key", default="prompt", metavar="COLUMN", help="holds text or messages (default: %(default)s)")
    add("--origin", default="teacher", metavar="NAME", help="each row's origin (default: %(default)s)")
    add_model_flags(add, max_tokens=512)
