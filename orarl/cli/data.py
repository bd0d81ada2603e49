"""Runs `orarl data check`, and prints what it found."""

import argparse
import contextlib
import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from orarl.cli.shared_flags import load_reward
from orarl.cli.terminal import show, table
from orarl.config import OracleSettings
from orarl.errors import OraRLError, excerpt
from orarl.models.turns import expects_end_of_think_block
from orarl.rewards.easyr1_reward import EasyR1RewardFunction
from orarl.rewards.reward_function import RewardFunction
from orarl.samples.host_layouts import EASYR1, Keys, has_layout
from orarl.tasks.formats import assume_open_think_block
from orarl.toolkit.check.audit import Audit, EasyR1Reader, FileOpener
from orarl.toolkit.check.judge import OracleJudge, ResponseLimit

VERL_RESPONSE_LENGTH = 512


def run_check(options: argparse.Namespace) -> int:
    if options.max_response_length and not options.tokenizer:
        raise OraRLError("--max-response-length counts tokens, so it needs --tokenizer.")
    with contextlib.redirect_stdout(sys.stderr):  # a reward function may print
        keys = Keys(options.prompt_key, options.image_key, options.video_key)
        trainer = options.trainer or (EASYR1 if has_layout(options.files[0]) else "verl")
        if trainer != EASYR1 and (options.answer_key or options.image_dir):
            raise OraRLError("--answer-key and --image-dir are EasyR1's settings. Add --trainer easyr1.")
        reward, open_file = (
            read_as_easyr1(options, keys, options.files[0]) if trainer == EASYR1 else (load_reward(options), None)
        )
        reward.timeout = options.reward_timeout
        length = load_limit(options, options.max_response_length or VERL_RESPONSE_LENGTH)
        settings = OracleSettings(key=options.oracle_key, template=options.oracle_template, bare=options.oracle_bare)
        judge = OracleJudge(reward, options.full_score, settings, length)
        audit = Audit(judge, Keys() if open_file else keys, not options.skip_media, options.examples, open_file)
        report = audit.run(options.files, options.val)
        judge.finish()
        report["constant_answers"] = judge.constant_answers.measure()
    functions = [f"{options.reward}:{options.reward_name}"] if options.reward else judge.reward_functions
    report["reward_functions"] = sorted(functions)
    report["oracle_writers"] = judge.describe_writers()
    report["bare_oracles"] = judge.describe_bare_answers()
    if length is None:
        report["unchecked"].append("the oracles' lengths (give --tokenizer)")
    show([json.dumps(report, indent=2)] if options.json else _describe_report(report))
    return 0 if report["ok"] else 1


def load_limit(options: argparse.Namespace, max_tokens: int) -> ResponseLimit | None:
    """Load any --tokenizer, and tell the tasks whether its chat template opens a think block."""
    limit = None
    if model := getattr(options, "tokenizer", None):
        limit = ResponseLimit(model, max_tokens, options.chat_template_kwargs, options.trust_remote_code)
    assume_open_think_block(bool(limit and expects_end_of_think_block(limit.tokenizer, options.chat_template_kwargs)))
    return limit


def read_as_easyr1(options: argparse.Namespace, keys: Keys, first_file: Path) -> tuple[RewardFunction, FileOpener]:
    reward = load_reward(options, is_for_easyr1=True)
    if not isinstance(reward, EasyR1RewardFunction):
        task = options.reward_kwargs.get("task")
        return reward, EasyR1Reader(keys, options.answer_key, options.image_dir, True, task).open
    uses_tasks = has_layout(first_file) and reward.reads_prepared_annotations()
    return reward, EasyR1Reader(keys, options.answer_key, options.image_dir, uses_tasks, reward.task).open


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
    yield from report["oracle_writers"]
    yield from report["bare_oracles"]["notes"]
    for task, best in report["constant_answers"].items():
        answer = excerpt(best["answer"], 120)
        yield f"On {best['rows']} rows of {task}, the constant answer {answer} earns {best['score']:.2f} on average."
    if report["unchecked"]:
        yield f"Not checked: {'; '.join(report['unchecked'])}."
    yield "No fault was found." if report["ok"] else f"{sum(f['rows'] for f in report['faults'].values())} fault(s)."
