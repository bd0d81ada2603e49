"""The flags of `orarl eval`, `orarl compare` and `orarl report`."""

from pathlib import Path
from typing import Any

from orarl.cli import arguments
from orarl.cli.arguments import add_command, count, json_object, listed
from orarl.evaluation.comparison.methods import METHODS


def add_eval(commands: Any) -> None:
    description = (
        "Score a model's greedy answers, or a file of predictions, with each field's own metrics. "
        "After an interruption, the same command goes on where it stopped."
    )
    parser = add_command(commands, "eval", "evaluate:run_eval", "score a checkpoint or its predictions", description)
    add = parser.add_argument
    add("--predictions", nargs="+", type=Path, metavar="FILE", help="rows of data_source, response and ground_truth")
    add("--json", action="store_true", help="print {task: {metric: fraction}}")
    arguments.add_reward_flags(add)

    add = parser.add_argument_group("answering").add_argument
    add("--model", help="a checkpoint of verl, a Hugging Face name or folder, or the server's name for it")
    add("--data", nargs="+", type=Path, metavar="FILE", help="prepared data, or any in verl's layout")
    add("--out", type=Path, metavar="FILE.jsonl", help="the file for the predictions (default: under outputs/eval)")
    add("--server", metavar="URL", help="ask this OpenAI-compatible server, and load no model")
    add("--api-key-env", metavar="NAME", help="the environment variable that holds its key")
    arguments.add_model_flags(add, max_tokens=1024)
    arguments.add_column_flags(add)


def add_compare(commands: Any) -> None:
    description = (
        "Run verl's command for each method and seed, on equal prompts and steps. The same command again keeps the "
        f"finished runs. The exit status is 1 if any failed. The methods are {', '.join(METHODS)}."
    )
    summary = "train with several methods and seeds, and compare them"
    add = add_command(commands, "compare", "compare:run_compare", summary, description).add_argument
    arguments.add_training_arguments(add)
    add("--out", type=Path, default=Path("outputs/compare"), metavar="DIR", help="(default: %(default)s)")
    add("--methods", type=listed(str), default=["grpo", "orarl"], metavar="A,B", help="(default: grpo,orarl)")
    add("--seeds", type=listed(int), default=[0, 1, 2], metavar="A,B", help="(default: 0,1,2)")
    add("--lrs", type=listed(float), default=[], metavar="A,B", help="learning rates to choose from, for each method")
    add("--jobs", type=count, default=1, metavar="N", help="runs at a time (default: %(default)s)")
    add("--address", metavar="URL", help="submit the runs as jobs to this Ray cluster, whose nodes must see --out")
    add(
        "--runtime-env-json", type=json_object, default={}, metavar="JSON", help="the runtime environment of those jobs"
    )


def add_report(commands: Any) -> None:
    summary = "write one HTML page about runs"
    add = add_command(commands, "report", "compare:run_report", summary, "Write one HTML page from logs.").add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="a log, or a folder of logs, runs or a comparison")
    add("--out", type=Path, default=Path("report.html"), metavar="FILE.html", help="(default: %(default)s)")
