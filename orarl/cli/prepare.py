"""Runs `orarl data prepare`, and prints what it wrote or, for a preview, the first samples."""

import argparse
import contextlib
import itertools
import json
import shlex
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from orarl.cli.data import load_limit
from orarl.cli.mixture_file import MIXTURE_KEYS, SOURCE_KEYS, is_mixture_file, read_mixture
from orarl.cli.shared_flags import load_reward
from orarl.cli.terminal import show, table
from orarl.config import OracleSettings
from orarl.errors import NeedsSetting, OraRLError
from orarl.integrations.launch.local_run import interruptible
from orarl.samples.host_layouts import EASYR1, join_messages
from orarl.samples.readers import read_records
from orarl.toolkit.check.judge import OracleJudge
from orarl.toolkit.prepare.outputs import Outputs, describe_manifest, describe_sources
from orarl.toolkit.prepare.run import prepare
from orarl.toolkit.prepare.sources import Mixture

_PREVIEWED = 100  # A preview reads at least this many usable records, so that it also shows their faults and repeats.
_REWARD_SECONDS = 120


def run_prepare(options: argparse.Namespace) -> int:
    if options.out is None and not options.preview:
        raise OraRLError("Name the output with --out FILE.parquet, or look at the first samples with --preview.")
    flags = {key: value for key, value in vars(options).items() if key in (*SOURCE_KEYS, *MIXTURE_KEYS)}
    if "field" in flags:
        flags["field"] = dict(flags["field"])
    mixture = read_mixture(options.inputs, flags)
    try:
        # A reward function may print, and an interruption must remove the drafts.
        with contextlib.redirect_stdout(sys.stderr), interruptible():
            reward = load_reward(options, is_for_easyr1=mixture.trainer == EASYR1)
            reward.timeout = _REWARD_SECONDS
            judge = OracleJudge(reward, options.full_score, OracleSettings(), load_limit(options, sys.maxsize))
            lines = list(_preview(options, mixture, judge) if options.preview else _write(options, mixture, judge))
    except NeedsSetting as error:
        if is_mixture_file(options.inputs[0]):
            raise OraRLError(f"{error} In the mixture file, a flag is a key of its source: `boxes: pixels`.") from None
        raise
    show(lines)
    return 0


def _write(options: argparse.Namespace, mixture: Mixture, judge: OracleJudge) -> Iterator[str]:
    outputs = Outputs.beside(options.out)
    manifest = prepare(mixture, outputs, judge if options.reward else None)
    train: Counter[str] = sum((Counter(source["train"]) for source in manifest["sources"]), Counter())
    held_out: Counter[str] = sum((Counter(source["held_out"]) for source in manifest["sources"]), Counter())
    yield from table(["task", "train", "held out"], [[task, train[task], held_out[task]] for task in train | held_out])
    yield from describe_manifest(manifest, outputs)
    yield f"Next: {shlex.join(_write_check_command(options, manifest, outputs))} --tokenizer MODEL"


def _write_check_command(options: argparse.Namespace, manifest: Mapping[str, Any], outputs: Outputs) -> Iterator[str]:
    yield from ("orarl", "data", "check", str(outputs.train))
    if "held_out" in manifest["files"]:
        yield from ("--val", str(outputs.held_out))
    for path in options.register:
        yield from ("--register", path)
    given = {
        "--reward": options.reward,
        "--reward-name": options.reward_name != "compute_score" and options.reward_name,
        "--reward-kwargs": options.reward_kwargs and json.dumps(options.reward_kwargs),
        "--full-score": options.full_score != 1 and f"{options.full_score:g}",
    }
    yield from (word for flag, value in given.items() if value for word in (flag, value))
    if any("missing_media" in source["notes"] for source in manifest["sources"]):
        yield "--skip-media"


def _preview(options: argparse.Namespace, mixture: Mixture, judge: OracleJudge) -> Iterator[str]:
    """Prepare the start of each source in a temporary folder, without choosing among its samples, and show them."""
    sources = tuple(replace(source, quota=None) for source in mixture.sources)
    whole = replace(mixture, sources=sources, held_out=0, max_per_media=None, trainer="verl")
    with tempfile.TemporaryDirectory() as folder:
        outputs, enough = Outputs.beside(Path(folder, "preview.parquet")), max(options.preview, _PREVIEWED)
        manifest = prepare(whole, outputs, judge if options.reward else None, enough)
        samples = (record.value for record in read_records(outputs.train, ()))
        for source in manifest["sources"]:
            for sample in list(itertools.islice(samples, sum(source["train"].values())))[: options.preview]:
                yield from _describe_sample(sample, judge, mixture.trainer)
    yield from describe_sources(manifest)
    yield "This preview read only the first rows, and wrote nothing."


def _describe_sample(sample: Mapping[str, Any], judge: OracleJudge, trainer: str) -> Iterator[str]:
    messages = [{"role": "user", "content": join_messages(sample["prompt"])}] if trainer == EASYR1 else sample["prompt"]
    yield f"=== {sample['extra_info']['origin']} ({sample['data_source']})"
    for message in messages:
        yield from (f"--- {message['role']}", message["content"])
    for kind in ("image", "video"):
        yield from (f"--- {kind} {entry[kind][:200]}" for entry in sample[f"{kind}s"])
    oracle, why_withheld = judge.find(sample)
    outcome = oracle.reason if oracle.score is None else f"scores {oracle.score:g}"
    yield from (f"--- oracle, which {outcome}", oracle.source.text)
    if why_withheld:
        yield f"--- A run withholds this bare answer, because {why_withheld}."
    yield ""
