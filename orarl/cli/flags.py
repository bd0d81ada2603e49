"""Declares every command and its flags. It imports no command, so that the help appears at once."""

import argparse
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from orarl.cli.flag_types import (
    count,
    count_or_all,
    json_object,
    labels,
    learning_rate,
    lines,
    listed,
    non_negative,
    pair,
    template_file,
)
from orarl.toolkit.compare.methods import METHODS

_PRECISIONS = ("float32", "bfloat16", "float16")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="orarl", description="Annotations as oracle rollouts, on stock verl.")
    parser.add_argument("--version", action="version", version=f"orarl {version('orarl')}")
    commands = parser.add_subparsers(dest="command", required=True)
    _add_demo(commands)
    _add_recipes(commands)
    _add_doctor(commands)
    data = commands.add_parser("data", help="prepare annotations for training, or check a data set")
    data_commands = data.add_subparsers(dest="action", required=True)
    _add_prepare(data_commands)
    _add_check(data_commands)
    _add_eval(commands)
    _add_export(commands)
    _add_compare(commands)
    _add_report(commands)
    _add_submit(commands)
    teacher = commands.add_parser("teacher", help="get solutions or demonstrations from a stronger model")
    _add_generate(teacher.add_subparsers(dest="action", required=True))
    return parser


def _add_demo(commands: Any) -> None:
    description = "Train SmolLM2-135M-Instruct on a generated temporal-grounding task, on the CPU, through verl."
    summary = "train a small model on the CPU, through verl"
    parser = _add_command(commands, "demo", "demo:run_demo", summary, description)
    parser.usage = "orarl demo [OUT_DIR] [KEY=VALUE ...]"
    explanation = "the folder for the results (default: outputs/demo), then any of verl's overrides"
    parser.add_argument("arguments", nargs="*", metavar="[OUT_DIR] [KEY=VALUE ...]", help=explanation)


def _add_recipes(commands: Any) -> None:
    description = "List the recipes that come with orarl. With a name, print that recipe, or copy it out to edit."
    summary = "list the recipes, or copy one out to edit"
    add = _add_command(commands, "recipes", "recipes:run_recipes", summary, description).add_argument
    add("name", nargs="?", metavar="NAME", help="a recipe from the list")
    add("--out", type=Path, metavar="DIR", help="copy it to this folder, with the recipes that it builds on")


def _add_submit(commands: Any) -> None:
    description = (
        "Submit verl's training command to a running Ray cluster. The arguments after -- arrive as they were typed. "
        "--wheel ships orarl with the job, for nodes that have verl and not the plugin."
    )
    parser = _add_command(commands, "submit", "submit:run_submit", "train on a Ray cluster", description)
    parser.usage = "orarl submit [--wheel FILE] [options of `ray job submit`] -- TRAINER_ARGUMENTS..."


def _add_doctor(commands: Any) -> None:
    description = "Check versions, settings, batch sizes and oracles, with no GPU, Ray or model weights."
    summary = "check a training command without running it"
    add = _add_command(commands, "doctor", "doctor:run_doctor", summary, description).add_argument
    _add_training_arguments(add)
    add("--samples", type=count_or_all, default=1000, metavar="N|all", help="oracles to score (default: %(default)s)")


def _add_prepare(commands: Any) -> None:
    description = (
        "Write annotations as the Parquet that verl or EasyR1 reads, with a manifest and a list of the samples left "
        "out. In a mixture file, each flag is a key: --media-root is media_root."
    )
    summary = "write annotations as the Parquet that a trainer reads"
    parser = _add_command(commands, "prepare", "prepare:run_prepare", summary, description)
    parser.argument_default = argparse.SUPPRESS  # A flag that is not given must not override the mixture file.
    add = parser.add_argument
    add("inputs", nargs="+", type=Path, metavar="INPUT", help="files, folders, names on the Hub, or one MIXTURE.yaml")
    add("--out", default=None, type=Path, metavar="FILE.parquet", help="the other outputs go beside it")
    add("--preview", type=count, nargs="?", const=3, default=0, metavar="N", help="show N samples, and write nothing")
    add("--trainer", metavar="verl|easyr1", help="the host whose layout to write (default: verl)")

    add = parser.add_argument_group("what a record means").add_argument
    add("--task", help="label, exact_match, token_f1, multiple_choice, math, a video task or one that you registered")
    field = "a column, a path such as answer=answers.text.0, or a template"
    add("--field", action="append", type=pair, metavar="OURS=THEIRS", help=field)
    add("--template", type=lines, metavar="JINJA", help=r"builds the question, as in '{{context}}\n{{question}}'")
    add("--system", type=lines, metavar="JINJA", help="builds the system message")
    add("--instruction", type=lines, metavar="TEXT", help="replaces the task's instruction; '' leaves it out")
    add("--answer-format", type=lines, metavar="TEXT", help="how a response gives its answer, as 'Answer: {answer}'")
    add("--labels", type=labels, metavar="A,B|FILE.manifest.json", help="the task label's set (default: the input's)")

    add = parser.add_argument_group("your own reward function, which needs no task").add_argument
    _add_reward_flags(add)
    add("--full-score", type=float, default=1.0, metavar="X", help="a right answer's score (default: %(default)s)")
    add("--tokenizer", metavar="MODEL", help="fit the oracles to this model's chat template, to score and show them")
    _add_tokenizer_flags(add)

    add = parser.add_argument_group("reading").add_argument
    add("--layout", help="the layout of a public data set, or `records` (default: detected)")
    add("--subset", metavar="NAME", help="the configuration of a data set on the Hub")
    add("--split", help="keep only this split, or `all` (default: all but those for testing and validation)")
    add("--name", help="each sample's extra_info.source (default: the file's name)")
    add("--boxes", metavar="UNIT", help="thousandths, fractions, pixels or pixels-xywh")
    add("--option-numbers", metavar="from-0|from-1|text", help="how a number names the right option")
    add("--decimal-mark", metavar="point|comma", help="how to read 4,125 (default: as the rest of the table shows)")
    add("--clip-times", metavar="clip|video", help="where times count from, if a record shows a clip of its video")
    add("--ignore", action="append", metavar="COLUMN", help="a column that must not be read")
    add("--late-spans", metavar="keep|trim|drop", help="what to do with spans past the clip's end (default: trim)")

    add = parser.add_argument_group("media").add_argument
    add("--media-root", type=Path, metavar="DIR", help="where relative paths start (default: the input's folder)")
    add("--missing-media", metavar="stop|keep|drop", help="what to do if a file is absent (default: stop)")
    add("--skip-media", action="store_true", help="do not open the files to test them and to learn their length")
    add("--fps", type=float, help="frames that the model sees per second (default: the video entry's, else 2)")
    add("--max-frames", type=count, metavar="N", help="the most frames of a video (default: 128)")
    add("--frame-pixels", type=count, metavar="N", help="the most pixels of a frame (default: 131072)")
    add("--image-pixels", type=count, metavar="N", help="the most pixels of an image (default: 1048576)")

    add = parser.add_argument_group("selecting").add_argument
    add("--quota", type=count, metavar="N", help="training samples from each input (default: all)")
    add("--held-out", type=int, metavar="N", help="validation samples, which the others do not give away")
    add("--max-per-media", type=count, metavar="N", help="the most prompts about one file (default: any number)")
    add("--benchmark", dest="benchmarks", action="append", type=Path, metavar="FILE", help="leave out its samples")
    add("--allow-shortfall", action="store_true", help="go on if a quota cannot be filled")
    add("--seed", type=int, help="the seed of the selection (default: 0)")


def _add_check(commands: Any) -> None:
    description = (
        "Check the oracles, media, spans, duplicates and leaks of any verl or EasyR1 data set. "
        "The exit status is 1 if it has faults."
    )
    parser = _add_command(commands, "check", "data:run_check", "find the faults of a data set", description)
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help="data.train_files")
    add("--val", nargs="+", type=Path, default=[], metavar="FILE", help="data.val_files")
    add("--json", action="store_true", help="print the report as JSON")
    add("--examples", type=count_or_all, default=3, metavar="N|all", help="examples per fault (default: %(default)s)")
    add("--skip-media", action="store_true", help="open no image or video")

    add = parser.add_argument_group("the run's settings").add_argument
    _add_reward_flags(add)
    add("--full-score", type=float, default=1.0, metavar="X", help="a right answer's score (default: %(default)s)")
    add("--reward-timeout", type=count, default=120, metavar="SECONDS", help="algorithm.orarl.time.reward_timeout")
    add("--tokenizer", metavar="MODEL", help="a Hugging Face name or folder, to find over-long oracles")
    add("--max-response-length", type=count, metavar="N", help="the limit in tokens (default: 512, as in verl)")
    _add_tokenizer_flags(add)
    add("--oracle-key", metavar="COLUMN", help="algorithm.orarl.oracle.key")
    add("--oracle-template", metavar="TEXT", help="algorithm.orarl.oracle.template")
    add("--oracle-bare", choices=("auto", "always", "never"), default="auto", help="algorithm.orarl.oracle.bare")
    _add_column_flags(add)

    add = parser.add_argument_group("EasyR1").add_argument
    add("--trainer", choices=("verl", "easyr1"), help="the data's host (default: the one prepared for, else verl)")
    add("--answer-key", metavar="COLUMN", help="data.answer_key (default: answer)")
    add("--image-dir", type=Path, metavar="DIR", help="data.image_dir")


def _add_eval(commands: Any) -> None:
    description = (
        "Score a model's answers, or a file of predictions, with each field's own metrics. A checkpoint answers and is "
        "scored as in its run's validation. After an interruption, the same command goes on where it stopped."
    )
    parser = _add_command(commands, "eval", "evaluate:run_eval", "score a checkpoint or its predictions", description)
    add = parser.add_argument
    add("--predictions", nargs="+", type=Path, metavar="FILE", help="rows of data_source, response and ground_truth")
    add("--json", action="store_true", help="print {task: {metric: fraction}}")
    add("--lenient", action="store_true", help="also score answers that are not in the task's format, and print both")
    add("--decimal-mark", choices=("point", "comma"), help="how to read 4,125 in the ground truth of predictions")
    _add_reward_flags(add)

    add = parser.add_argument_group("answering").add_argument
    add("--model", help="a run's folder, a checkpoint, a Hugging Face name or folder, or the server's name for it")
    add("--data", nargs="+", type=Path, metavar="FILE", help="prepared data, or any in verl's layout")
    add("--out", type=Path, metavar="FILE.jsonl", help="the file for the predictions (default: under outputs/eval)")
    _add_server_flags(add)
    add("--tokenizer", metavar="MODEL", help="the server's model, to see whether its chat template opens <think>")
    add("--max-tokens", type=count, metavar="N", help="answer length (default: the run's, else 1024)")
    add("--dtype", choices=_PRECISIONS, help="the precision to compute in (default: that of the run's sampler)")
    _add_model_flags(add)
    _add_column_flags(add)

    add = parser.add_argument_group("sampling, for pass@k and mean@k").add_argument
    add("--samples", type=count, default=1, metavar="K", help="responses to each prompt (default: %(default)s)")
    add("--temperature", type=non_negative, metavar="X", help="(default: 0, or 1 with --samples above 1)")
    add("--seed", type=int, default=0, help="the seed of the sampling (default: %(default)s)")
    add("--full-score", type=float, default=1.0, metavar="X", help="a right answer's score (default: %(default)s)")


def _add_export(commands: Any) -> None:
    description = (
        "Write a checkpoint as a Hugging Face folder that transformers and vLLM load, with any adapter merged."
    )
    summary = "turn a checkpoint into a model that you can serve"
    add = _add_command(commands, "export", "export:run_export", summary, description).add_argument
    add("run", metavar="RUN", help="a run's folder, for its latest checkpoint, or one checkpoint")
    add("--out", required=True, type=Path, metavar="FOLDER", help="a new folder")
    add("--dtype", choices=_PRECISIONS, help="(default: the checkpoint's, and float32 with an adapter)")
    add("--base", metavar="MODEL", help="the model of a checkpoint that holds only an adapter (default: the run's)")
    add("--trust-remote-code", action="store_true", help="run the code that comes with the model")


def _add_compare(commands: Any) -> None:
    description = (
        "Run verl's command for each method and seed, on equal prompts and steps. The same command again keeps the "
        f"finished runs. The exit status is 1 if any failed. The methods are {', '.join(METHODS)}."
    )
    summary = "train with several methods and seeds, and compare them"
    add = _add_command(commands, "compare", "compare:run_compare", summary, description).add_argument
    _add_training_arguments(add)
    add("--out", type=Path, default=Path("outputs/compare"), metavar="DIR", help="(default: %(default)s)")
    add("--methods", type=listed(str), metavar="A,B", help="(default: grpo, and the method of the overrides)")
    add("--seeds", type=listed(int), default=[0, 1, 2], metavar="A,B", help="(default: 0,1,2)")
    rates = "learning rates to choose from; a method that has any of the form METHOD=RATE gets only those"
    add("--lrs", type=listed(learning_rate), default=[], metavar="A,METHOD=B", help=rates)
    add("--test", nargs="+", default=[], metavar="FILE", help="measure the results on this data, not on data.val_files")
    share = "the share of the steps or the time that sft_grpo gives to SFT (default: %(default)s)"
    add("--sft-share", type=float, default=0.5, metavar="SHARE", help=share)
    add("--seconds", type=float, metavar="S", help="give every run this much time to train, and not the same steps")
    add("--jobs", type=count, default=1, metavar="N", help="runs at a time (default: %(default)s)")
    add("--address", metavar="URL", help="submit the runs as jobs to this Ray cluster, whose nodes must see --out")
    add("--runtime-env-json", type=json_object, default={}, metavar="JSON", help="the jobs' runtime environment")


def _add_report(commands: Any) -> None:
    summary = "write one HTML page about runs"
    add = _add_command(commands, "report", "compare:run_report", summary, "Write one HTML page from logs.").add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="a run's folder, a log, or a folder of either")
    add("--out", type=Path, default=Path("report.html"), metavar="FILE.html", help="(default: %(default)s)")


def _add_generate(commands: Any) -> None:
    description = (
        "With --out FILE.parquet, copy training data and add the teacher's solutions that score in full as its "
        "oracles. With --out FILE.jsonl, write the teacher's answers as demonstrations for "
        "algorithm.orarl.offline.path. After an interruption, the same command goes on where it stopped."
    )
    summary = "write a teacher's solutions as oracles, or its answers as demonstrations"
    parser = _add_command(commands, "generate", "teacher:run_generate", summary, description)
    parser.set_defaults(default_of=parser.get_default)  # The command uses this to tell which flags were changed.
    add = parser.add_argument
    add("--teacher", required=True, metavar="MODEL", help="a Hugging Face name or folder, or the server's name for it")
    add("--data", required=True, nargs="+", type=Path, metavar="FILE", help="training data, or any file of prompts")
    add("--out", required=True, type=Path, metavar="FILE", help="training data (.parquet) or demonstrations (.jsonl)")
    _add_column_flags(add)

    add = parser.add_argument_group("the teacher").add_argument
    _add_server_flags(add)
    add("--max-tokens", type=count, default=512, metavar="N", help="answer length (default: %(default)s)")
    _add_model_flags(add)
    add("--temperature", type=non_negative, metavar="X", help="(default: 0, or 0.7 with --samples above 1)")
    add("--seed", type=int, default=0, help="the seed of the sampling (default: %(default)s)")

    add = parser.add_argument_group("the student").add_argument
    add("--student", metavar="MODEL", help="the model that will train, to fit the think tags to its chat template")
    add("--student-template-kwargs", type=json_object, default={}, metavar="JSON", help="the options of that template")

    add = parser.add_argument_group("solutions, for FILE.parquet").add_argument
    add("--samples", type=count, default=1, metavar="N", help="the most responses to a prompt (default: %(default)s)")
    _add_reward_flags(add)
    add("--full-score", type=float, default=1.0, metavar="X", help="a right answer's score (default: %(default)s)")
    add("--max-response-length", type=count, metavar="N", help="the student's limit in tokens (default: none)")
    add("--replace-oracles", action="store_true", help="also solve the samples that have an oracle in the data")
    add("--trainer", choices=("verl", "easyr1"), help="the data's host (default: the one prepared for, else verl)")
    add("--answer-key", metavar="COLUMN", help="EasyR1's data.answer_key (default: answer)")
    add("--image-dir", type=Path, metavar="DIR", help="EasyR1's data.image_dir")
    add("--format-prompt", type=Path, metavar="FILE.jinja", help="EasyR1's data.format_prompt")

    add = parser.add_argument_group("demonstrations, for FILE.jsonl").add_argument
    add("--origin", default="teacher", metavar="NAME", help="each answer's origin (default: %(default)s)")


def _add_command(commands: Any, name: str, handler: str, summary: str, description: str) -> Any:
    """Add a command and return its parser. Its `handler`, a `module:function`, is imported only when it runs."""
    parser = commands.add_parser(name, help=summary, description=description)
    parser.set_defaults(handler=f"orarl.cli.{handler}")  # Some handlers load torch, which is slow.
    return parser


def _add_training_arguments(add: Callable[..., Any]) -> None:
    add("arguments", nargs="*", metavar="KEY=VALUE", help="the overrides of the training command")
    add("--config-dir", "-cd", "--config-path", "-cp", metavar="DIR", help="the folder of your own recipe")
    add("--config-name", "-cn", metavar="NAME", help="the recipe")


def _add_reward_flags(add: Callable[..., Any]) -> None:
    add(
        "--reward",
        default=None,
        metavar="FILE.py",
        help="a reward function (default: orarl's for its tasks, else verl's)",
    )
    add("--register", action="append", default=[], metavar="FILE.py", help="a file that registers your own tasks")
    add("--reward-name", default="compute_score", metavar="NAME", help="the function's name (default: %(default)s)")
    add("--reward-kwargs", type=json_object, default={}, metavar="JSON", help="further arguments of the function")


def _add_server_flags(add: Callable[..., Any]) -> None:
    add("--server", metavar="URL", help="ask this OpenAI-compatible server, and load no model")
    add("--api-key-env", metavar="NAME", help="the environment variable that holds its key")


def _add_model_flags(add: Callable[..., Any]) -> None:
    add("--chat-template", type=template_file, metavar="FILE.jinja", help="a template for a model that has none")
    add("--batch-size", type=count, default=16, metavar="N", help="prompts at a time (default: %(default)s)")
    _add_tokenizer_flags(add)


def _add_tokenizer_flags(add: Callable[..., Any]) -> None:
    add("--chat-template-kwargs", type=json_object, default={}, metavar="JSON", help='as {"enable_thinking": false}')
    add("--trust-remote-code", action="store_true", default=False, help="run the code that comes with the model")


def _add_column_flags(add: Callable[..., Any]) -> None:
    for key, default in (("prompt", "prompt"), ("image", "images"), ("video", "videos")):
        add(f"--{key}-key", default=default, metavar="COLUMN", help=f"data.{key}_key (default: %(default)s)")
