"""`orarl data prepare` and `orarl data check`: run them, and print what they found."""

import argparse
import contextlib
import json
import shlex
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from orarl.cli.rewards import load_reward
from orarl.cli.terminal import show, table
from orarl.config import OracleSettings
from orarl.data.audit import Audit
from orarl.data.prepare.mixture_file import MIXTURE_KEYS, SOURCE_KEYS, is_mixture_file, read_mixture
from orarl.data.prepare.outputs import Outputs
from orarl.data.prepare.run import prepare
from orarl.data.samples import Keys
from orarl.data.sources import NeedsSetting
from orarl.errors import OraRLError
from orarl.integrations.launch import interruptible
from orarl.integrations.verl_plugin.oracle_judge import Length, OracleJudge
from orarl.integrations.verl_plugin.scorers import load_module

_VERL_RESPONSE_LENGTH = 512


def run_prepare(options: argparse.Namespace) -> int:
    registered = getattr(options, "register", [])
    for path in registered:
        load_module(path)
    flags = {key: value for key, value in vars(options).items() if key in (*SOURCE_KEYS, *MIXTURE_KEYS)}
    if "field" in flags:
        flags["field"] = dict(flags["field"])
    outputs, mixture = Outputs.beside(options.out), read_mixture(options.inputs, flags)
    try:
        with interruptible():  # so that the drafts are removed
            manifest = prepare(mixture, outputs)
    except NeedsSetting as error:
        if is_mixture_file(options.inputs[0]):
            raise OraRLError(f"{error} In the mixture file, a flag is a key of its source: `boxes: pixels`.") from None
        raise

    check = ["orarl", "data", "check", str(outputs.train)]
    check += ["--val", str(outputs.held_out)] * ("held_out" in manifest["files"])
    check += [word for path in registered for word in ("--register", path)]
    check += ["--skip-media"] * any("missing_media" in source["notes"] for source in manifest["sources"])
    show([*_describe_manifest(manifest, outputs), f"Next: {shlex.join(check)} --tokenizer MODEL"])
    return 0


def run_check(options: argparse.Namespace) -> int:
    if options.max_response_length and not options.tokenizer:
        raise OraRLError("--max-response-length counts tokens, so it needs --tokenizer.")
    with contextlib.redirect_stdout(sys.stderr):  # a reward function may print
        reward = load_reward(options)
        length = None
        if options.tokenizer:
            limit = options.max_response_length or _VERL_RESPONSE_LENGTH
            length = Length(options.tokenizer, limit, options.chat_template_kwargs, options.trust_remote_code)
        settings = OracleSettings(key=options.oracle_key, template=options.oracle_template)
        judge = OracleJudge(reward, options.full_score, settings, length)
        keys = Keys(options.prompt_key, options.image_key, options.video_key)
        report = Audit(judge, keys, not options.skip_media, options.examples).run(options.files, options.val)
        judge.finish()
    report["reward_functions"] = (
        [f"{options.reward}:{options.reward_name}"] if options.reward else sorted(judge.scorers)
    )
    report["unchecked"] += ["the oracles' lengths (give --tokenizer)"] * (length is None)
    show([json.dumps(report, indent=2)] if options.json else list(_describe_report(report)))
    return 0 if report["ok"] else 1


def _describe_manifest(manifest: Mapping[str, Any], outputs: Outputs) -> Iterator[str]:
    train, held_out = (
        sum((Counter(s[part]) for s in manifest["sources"]), Counter()) for part in ("train", "held_out")
    )
    yield from table(["task", "train", "held out"], [[task, train[task], held_out[task]] for task in train | held_out])
    for source in manifest["sources"]:
        count = sum(source["train"].values())
        yield f"\n{source['input']} ({source['layout']}): {count} of {source['rows']} rows will train."
        if count < (source["quota"] or 0):
            yield f"  That is short of its quota of {source['quota']}."
        for part, verb in (("left_out", "left out"), ("notes", "kept")):
            for kind, found in source[part].items():
                yield f"  {found['rows']} {verb}, {kind.replace('_', ' ')}. For example, {found['examples'][0]}."
    yield ""
    for source in manifest["benchmarks"]:
        yield f"Compared with {source['input']}: {source['rows']} rows, {source['rows_with_media']} of them with media."
    for part, file in manifest["files"].items():
        yield f"Wrote {getattr(outputs, part)} ({file['rows']} rows)."
    yield f"Wrote {outputs.manifest}."


def _describe_report(report: Mapping[str, Any]) -> Iterator[str]:
    rows = [
        [name, task["train"], task["val"], ", ".join(f"{n} {kind}" for kind, n in task["faults"].items()) or "none"]
        for name, task in report["tasks"].items()
    ]
    yield from table(["task", "train", "val", "faults"], rows)
    for kind, found in report["faults"].items():
        yield f"\n{kind}: {found['rows']} row(s)"
        yield from (f"  - {example}" for example in found["examples"])
        if more := found["rows"] - len(found["examples"]):
            yield f"  ... and {more} more (--examples all lists them)."
        yield f"  Fix: {found['fix']}"
    yield ""
    if report["reward_functions"]:
        yield f"Scored with {' and '.join(report['reward_functions'])}."
    if report["unchecked"]:
        yield f"Not checked: {'; '.join(report['unchecked'])}."
    yield "No fault was found." if report["ok"] else f"{sum(f['rows'] for f in report['faults'].values())} fault(s)."
