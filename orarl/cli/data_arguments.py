"""The flags of `orarl data prepare` and `orarl data check`."""

import argparse
from pathlib import Path
from typing import Any

from orarl.cli import arguments
from orarl.cli.arguments import add_command, count, count_or_all, pair


def add_prepare(commands: Any) -> None:
    description = (
        "Write annotations as the Parquet that verl or EasyR1 reads, with a manifest and a list of the samples left "
        "out. In a mixture file, each flag is a key: --media-root is media_root."
    )
    summary = "write annotations as the Parquet that a trainer reads"
    parser = add_command(commands, "prepare", "data:run_prepare", summary, description)
    parser.argument_default = argparse.SUPPRESS  # A flag that is not given must not override the mixture file.
    add = parser.add_argument
    add("inputs", nargs="+", type=Path, metavar="INPUT", help="annotation files, a GOT-10k folder or one MIXTURE.yaml")
    add("--out", required=True, type=Path, metavar="FILE.parquet", help="the other outputs go beside it")
    add("--trainer", metavar="verl|easyr1", help="the host whose layout to write (default: verl)")

    add = parser.add_argument_group("reading").add_argument
    add("--task", help="the family, where neither the layout nor the records name it")
    add("--register", action="append", metavar="FILE.py", help="a file that registers your own tasks")
    add("--layout", help="the layout of a public data set, or `records` (default: detected)")
    add("--field", action="append", type=pair, metavar="OURS=THEIRS", help="a column's name, as in question=caption")
    add("--split", help="keep only the samples of this split")
    add("--name", help="each sample's extra_info.source (default: the file's name)")
    add("--boxes", metavar="UNIT", help="thousandths, fractions, pixels or pixels-xywh")
    add("--option-numbers", metavar="from-0|from-1|text", help="how a number names the right option")
    add("--late-spans", metavar="keep|trim|drop", help="what to do with spans past the clip's end (default: keep)")

    add = parser.add_argument_group("media").add_argument
    add("--media-root", type=Path, metavar="DIR", help="where relative paths start (default: the input's folder)")
    add("--missing-media", metavar="stop|keep|drop", help="what to do if a file is absent (default: stop)")
    add("--fps", type=float, help="frames that the model sees per second (default: the video entry's, else 2)")
    add("--max-frames", type=count, metavar="N", help="the most frames of a video (default: 128)")
    add("--frame-pixels", type=count, metavar="N", help="the most pixels of a frame (default: 131072)")
    add("--image-pixels", type=count, metavar="N", help="the most pixels of an image (default: 1048576)")

    add = parser.add_argument_group("selecting").add_argument
    add("--quota", type=count, metavar="N", help="training samples from each input (default: all)")
    add("--held-out", type=int, metavar="N", help="validation samples, which share no media with the others")
    add("--max-per-media", type=count, metavar="N", help="the most prompts about one file (default: any number)")
    add("--benchmark", dest="benchmarks", action="append", type=Path, metavar="FILE", help="leave out its samples")
    add("--allow-shortfall", action="store_true", help="go on if a quota cannot be filled")
    add("--seed", type=int, help="the seed of the selection (default: 0)")


def add_check(commands: Any) -> None:
    description = (
        "Check the oracles, media, spans, duplicates and leaks of any verl or EasyR1 data set. "
        "The exit status is 1 if it has faults."
    )
    parser = add_command(commands, "check", "data:run_check", "find the faults of a data set", description)
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help="data.train_files")
    add("--val", nargs="+", type=Path, default=[], metavar="FILE", help="data.val_files")
    add("--json", action="store_true", help="print the report as JSON")
    add("--examples", type=count_or_all, default=3, metavar="N|all", help="examples per fault (default: %(default)s)")
    add("--skip-media", action="store_true", help="open no image or video")

    add = parser.add_argument_group("the run's settings").add_argument
    arguments.add_reward_flags(add)
    add("--full-score", type=float, default=1.0, metavar="X", help="a right answer's score (default: %(default)s)")
    add("--tokenizer", metavar="MODEL", help="a Hugging Face name or folder, to find over-long oracles")
    add("--max-response-length", type=count, metavar="N", help="the limit in tokens (default: 512, as in verl)")
    arguments.add_tokenizer_flags(add)
    add("--oracle-key", metavar="COLUMN", help="algorithm.orarl.oracle.key")
    add("--oracle-template", metavar="TEXT", help="algorithm.orarl.oracle.template")
    arguments.add_column_flags(add)

    add = parser.add_argument_group("EasyR1").add_argument
    add("--trainer", choices=("verl", "easyr1"), help="the data's host (default: the one prepared for, else verl)")
    add("--answer-key", metavar="COLUMN", help="data.answer_key (default: answer)")
    add("--image-dir", type=Path, metavar="DIR", help="data.image_dir")
