"""The flags of `orarl data prepare` and `orarl data check`."""

import argparse
from pathlib import Path

from orarl.cli.arguments import add_column_flags, count, count_or_all, json_object, pair
from orarl.cli.rewards import add_reward_flags


def add_data_commands(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(dest="action", required=True)
    _add_prepare(
        commands.add_parser(
            "prepare",
            help="write annotations as the Parquet that a trainer reads",
            description="Write annotations as the Parquet that verl or EasyR1 reads, with a manifest and a list of the "
            "rows left out. In a mixture file, each flag is a key: --media-root is media_root.",
            argument_default=argparse.SUPPRESS,  # the settings have the defaults
        )
    )
    _add_check(
        commands.add_parser(
            "check",
            help="find the faults of a data set",
            description="Check the oracles, media, spans, duplicates and leaks of any verl or EasyR1 data set. The "
            "exit status is 1 if it has faults.",
        )
    )


def _add_prepare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", type=Path, metavar="INPUT", help="annotation files, a GOT-10k folder or one MIXTURE.yaml")
    add("--out", required=True, type=Path, metavar="FILE.parquet", help="the other outputs go beside it")
    add("--trainer", metavar="verl|easyr1", help="whose layout to write (default: verl)")

    add = parser.add_argument_group("reading").add_argument
    add("--task", help="the family, where neither the layout nor the records name it")
    add("--register", action="append", metavar="FILE.py", help="runs first, for the tasks that it registers")
    add("--layout", help="a public data set's, or `records` (default: detected)")
    add("--field", action="append", type=pair, metavar="OURS=THEIRS", help="a column's name, as in question=caption")
    add("--split", help="keep only the rows of this split")
    add("--name", help="each row's extra_info.source (default: the file's)")
    add("--boxes", metavar="UNIT", help="thousandths, fractions, pixels or pixels-xywh")
    add("--option-numbers", metavar="from-0|from-1|text", help="how a number names the right option")
    add("--late-spans", metavar="keep|trim|drop", help="for spans past the clip's end (default: keep)")

    add = parser.add_argument_group("media").add_argument
    add("--media-root", type=Path, metavar="DIR", help="where relative paths start (default: the input's folder)")
    add("--missing-media", metavar="stop|keep|drop", help="for rows whose files are absent (default: stop)")
    add("--fps", type=float, help="frames that the model sees per second (default: the video entry's, else 2)")
    add("--max-frames", type=count, metavar="N", help="of a video (default: 128)")
    add("--frame-pixels", type=count, metavar="N", help="a frame is scaled down to these (default: 131072)")
    add("--image-pixels", type=count, metavar="N", help="an image is scaled down to these (default: 1048576)")

    add = parser.add_argument_group("selecting").add_argument
    add("--quota", type=count, metavar="N", help="training rows from each input (default: all)")
    add("--held-out", type=int, metavar="N", help="rows for validation, which share no media with the others")
    add("--max-per-media", type=count, metavar="N", help="prompts for one file (default: any number)")
    add("--benchmark", dest="benchmarks", action="append", type=Path, metavar="FILE", help="leave out its overlap")
    add("--allow-shortfall", action="store_true", help="go on where a quota cannot be filled")
    add("--seed", type=int, help="of the selection (default: 0)")


def _add_check(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help="data.train_files")
    add("--val", nargs="+", type=Path, default=[], metavar="FILE", help="data.val_files")
    add("--json", action="store_true", help="print the report as JSON")
    add("--examples", type=count_or_all, default=3, metavar="N|all", help="of each fault (default: %(default)s)")
    add("--skip-media", action="store_true", help="open no image or video")

    add = parser.add_argument_group("the run's settings").add_argument
    add_reward_flags(add)
    add("--full-score", type=float, default=1.0, metavar="X", help="(default: %(default)s)")
    add("--tokenizer", metavar="MODEL", help="a Hugging Face name or folder, to find over-long oracles")
    add("--max-response-length", type=count, metavar="N", help="in tokens (default: verl's, 512)")
    add("--chat-template-kwargs", type=json_object, default={}, metavar="JSON", help='as {"enable_thinking": false}')
    add("--trust-remote-code", action="store_true", help="run the tokenizer's own code")
    add("--oracle-key", metavar="COLUMN", help="algorithm.orarl.oracle.key")
    add("--oracle-template", metavar="TEXT", help="algorithm.orarl.oracle.template")
    add_column_flags(add)

    add = parser.add_argument_group("EasyR1").add_argument
    add(
        "--trainer",
        choices=("verl", "easyr1"),
        help="whose layout and reward function (default: verl, unless prepared)",
    )
    add("--answer-key", metavar="COLUMN", help="data.answer_key (default: answer)")
    add("--image-dir", type=Path, metavar="DIR", help="data.image_dir")
