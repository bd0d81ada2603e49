"""The flags of `orarl eval`, `orarl compare` and `orarl report`."""

import argparse
from pathlib import Path
from typing import Any

from orarl.cli.arguments import add_column_flags, add_model_flags, add_recipe_flags, count, json_object, listed
from orarl.cli.rewards import add_reward_flags
from orarl.evaluation.comparison.methods import METHODS


def add_evaluation_commands(commands: Any) -> None:
    _add_eval(
        commands.add_parser(
            "eval",
            help="score a checkpoint, or a file of predictions",
            description="Score a model's greedy answers, or a file of predictions, with each field's own metrics. "
            "After an interruption, the same command goes on where it stopped.",
        )
    )
    _add_compare(
        commands.add_parser(
            "compare",
            help="train with several methods and seeds, and compare them",
            description="Run verl's command for each method and seed, on equal prompts and steps. The same command "
            "again keeps the finished runs. The exit status is 1 if any failed.",
        )
    )
    add = commands.add_parser(
        "report", help="write one HTML page about runs", description="Write one HTML page from verl's file logs."
    ).add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="a log, or a folder of logs, runs or a comparison")
    add("--out", type=Path, default=Path("report.html"), metavar="FILE.html", help="(default: %(default)s)")


def _add_eval(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--predictions", nargs="+", type=Path, metavar="FILE", help="rows of data_source, response and ground_truth")
    add("--json", action="store_true", help="print {task: {metric: fraction}}")
    add_reward_flags(add)

    add = parser.add_argument_group("answering").add_argument
    add("--model", help="a checkpoint of verl, a Hugging Face name or folder, or the server's name for it")
    add("--data", nargs="+", type=Path, metavar="FILE", help="prepared data, or any in verl's layout")
    add("--out", type=Path, metavar="FILE.jsonl", help="for the predictions (default: under outputs/eval)")
    add("--server", metavar="URL", help="an OpenAI-compatible one, in place of transformers")
    add("--api-key-env", metavar="NAME", help="the environment variable that holds its key")
    add_model_flags(add, max_tokens=1024)
    add_column_flags(add)


def _add_compare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("arguments", nargs="*", metavar="KEY=VALUE", help="the overrides of the training command")
    add_recipe_flags(add)
    add("--out", type=Path, default=Path("outputs/compare"), metavar="DIR", help="(default: %(default)s)")
    names = ",".join(METHODS)
    add(
        "--methods",
        type=listed(str),
        default=["grpo", "orarl"],
        metavar="A,B",
        help=f"of {names} (default: grpo,orarl)",
    )
    add("--seeds", type=listed(int), default=[0, 1, 2], metavar="A,B", help="(default: 0,1,2)")
    add("--lrs", type=listed(float), default=[], metavar="A,B", help="learning rates to choose from, for each method")
    add("--jobs", type=count, default=1, metavar="N", help="runs at a time (default: %(default)s)")
    add("--address", metavar="URL", help="submit the runs as jobs to this Ray cluster, whose nodes must see --out")
    add("--runtime-env-json", type=json_object, default={}, metavar="JSON", help="of those jobs")
