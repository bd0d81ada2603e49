"""Parses the command line and hands over to a command."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from orarl.cli.arguments import count, count_or_all, json_object
from orarl.cli.data_arguments import add_data_commands
from orarl.errors import MissingExtra, OraRLError


def main(argv: Sequence[str] | None = None) -> int:
    parser = _make_parser()
    # Overrides may stand on both sides of an option, which argparse's subcommands cannot parse.
    options, rest = parser.parse_known_args(argv)
    if unknown := [word for word in rest if word.startswith("-") or options.command in ("data", "teacher")]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    arguments = [*getattr(options, "arguments", ()), *rest]
    try:
        if options.command == "data":
            from orarl.cli.data import run_check, run_prepare

            return (run_check if options.action == "check" else run_prepare)(options)
        if options.command == "teacher":
            from orarl.cli.teacher import run_generate

            run_generate(options)
            return 0
        if options.command == "doctor":
            from orarl.cli.doctor import run_doctor

            return run_doctor(options.config_dir, options.config_name, arguments, options.samples)
        from orarl.cli.demo import run_demo

        run_demo(arguments)
    except (OraRLError, MissingExtra) as error:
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
        "--samples", type=count_or_all, default=1000, metavar="N|all", help="oracles to score (default: %(default)s)"
    )
    add_data_commands(commands.add_parser("data", help="prepare annotations for training, or check a data set"))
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
    add("--max-tokens", type=count, default=512, metavar="N", help="of each answer (default: %(default)s)")
    add("--batch-size", type=count, default=16, metavar="N", help="prompts at a time (default: %(default)s)")
    add("--origin", default="teacher", metavar="NAME", help="each row's origin (default: %(default)s)")
    add("--chat-template-kwargs", type=json_object, default={}, metavar="JSON", help='as {"enable_thinking": false}')
    add("--trust-remote-code", action="store_true", help="run the model's own code")
