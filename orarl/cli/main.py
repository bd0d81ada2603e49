"""Parses the command line and hands over to a command."""

import argparse
import pkgutil
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from orarl.cli.arguments import add_command, add_model_flags, add_training_arguments, count_or_all
from orarl.cli.data_arguments import add_check, add_prepare
from orarl.cli.evaluation_arguments import add_compare, add_eval, add_report
from orarl.cli.terminal import show
from orarl.errors import MissingExtra, OraRLError


def main(argv: Sequence[str] | None = None) -> int:
    parser = _make_parser()
    # Overrides may stand on both sides of an option, which argparse's subcommands cannot parse.
    options, rest = parser.parse_known_args(argv)
    if unknown := [word for word in rest if word.startswith("-") or not hasattr(options, "arguments")]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    options.arguments = [*getattr(options, "arguments", ()), *rest]
    try:
        return int(pkgutil.resolve_name(options.handler)(options))
    except (OraRLError, MissingExtra) as error:
        show([f"orarl: {error}"], sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="orarl", description="Annotations as oracle rollouts, on stock verl.")
    parser.add_argument("--version", action="version", version=f"orarl {version('orarl')}")
    commands = parser.add_subparsers(dest="command", required=True)
    _add_demo(commands)
    _add_doctor(commands)
    data = commands.add_parser("data", help="prepare annotations for training, or check a data set")
    data_commands = data.add_subparsers(dest="action", required=True)
    add_prepare(data_commands)
    add_check(data_commands)
    add_eval(commands)
    add_compare(commands)
    add_report(commands)
    teacher = commands.add_parser("teacher", help="write a teacher's answers as demonstrations")
    _add_generate(teacher.add_subparsers(dest="action", required=True))
    return parser


def _add_demo(commands: Any) -> None:
    description = "Train SmolLM2-135M-Instruct on a generated temporal-grounding task, on the CPU, through verl."
    parser = add_command(commands, "demo", "demo:run_demo", "train a small model on the CPU, through verl", description)
    parser.usage = "orarl demo [OUT_DIR] [KEY=VALUE ...]"
    explanation = "the folder for the results (default: outputs/demo), then any of verl's overrides"
    parser.add_argument("arguments", nargs="*", metavar="[OUT_DIR] [KEY=VALUE ...]", help=explanation)


def _add_doctor(commands: Any) -> None:
    description = "Check versions, settings, batch sizes and oracles, with no GPU, Ray or model weights."
    summary = "check a training command without running it"
    add = add_command(commands, "doctor", "doctor:run_doctor", summary, description).add_argument
    add_training_arguments(add)
    add("--samples", type=count_or_all, default=1000, metavar="N|all", help="oracles to score (default: %(default)s)")


def _add_generate(commands: Any) -> None:
    description = (
        "Write a teacher's greedy answers for algorithm.orarl.offline.path. "
        "After an interruption, the same command goes on where it stopped."
    )
    summary = "write a teacher's greedy answers"
    add = add_command(commands, "generate", "teacher:run_generate", summary, description).add_argument
    add("--teacher", required=True, metavar="MODEL", help="a Hugging Face name or folder")
    add("--data", required=True, nargs="+", type=Path, metavar="FILE", help="prompts: Parquet, JSON Lines, JSON or CSV")
    add("--out", required=True, type=Path, metavar="FILE.jsonl", help="the output, which is never overwritten")
    add("--prompt-key", default="prompt", metavar="COLUMN", help="holds text or messages (default: %(default)s)")
    add("--origin", default="teacher", metavar="NAME", help="each answer's origin (default: %(default)s)")
    add_model_flags(add, max_tokens=512)
