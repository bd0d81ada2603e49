"""Runs `orarl eval`, which scores predictions, or first has a model make them."""

import argparse
import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from orarl.cli.rewards import load_reward
from orarl.cli.servers import connect
from orarl.cli.terminal import show, table
from orarl.data.schema import FORMAT_KEY
from orarl.data.verl_layout import Keys
from orarl.errors import OraRLError
from orarl.evaluation.scoring.measures import CONFIDENCE, LENIENT, Estimate, Measures
from orarl.evaluation.scoring.predictions import FORMAT, IN_THINK_BLOCK, read_predictions
from orarl.evaluation.scoring.questions import read_questions
from orarl.inference.answers import write_answers
from orarl.inference.chats import digest
from orarl.oracles.judge import ResponseLimit
from orarl.rewards.reward_function import RewardFunction
from orarl.tasks.registry import TASKS

Results = Mapping[str, Mapping[str, Estimate]]
_WEIGHTS = (".safetensors", ".bin", ".pt")
_WITH_REASONING = "with_reasoning"  # marks a server's answer; earlier versions stored only its content


def run_eval(options: argparse.Namespace) -> int:
    given = {name for name in ("predictions", "model", "data") if getattr(options, name)}
    if given not in ({"predictions"}, {"model", "data"}):
        raise OraRLError("Give either --predictions FILE, or --model MODEL and --data FILE.")
    with contextlib.redirect_stdout(sys.stderr):  # a reward function may print
        reward = load_reward(options)
        measures = Measures(reward, options.lenient)
        for path in options.predictions or [_predict(options, reward)]:
            measures.add(read_predictions(path, options.decimal_mark))
    results = measures.estimate()
    if not results:
        raise OraRLError(f"There is no prediction in {', '.join(map(str, options.predictions))}.")

    notes = [f"{task}: {TASKS[task].unmeasured}" for task in results if task in TASKS and TASKS[task].unmeasured]
    for task, found in measures.unusable.describe().items():
        notes.append(f"{task}: {found['rows']} unusable annotation(s) score 0. For example, {found['examples'][0]}.")
    if options.lenient:
        strict = [task for task, metrics in results.items() if not any(name.startswith(LENIENT) for name in metrics)]
        notes += [f"{task}: only the built-in tasks have a lenient reading." for task in strict]
    show([json.dumps(_as_fractions(results), indent=2)] if options.json else _describe(results, options.lenient))
    if notes:
        show(notes, sys.stderr)
    return 0


def _predict(options: argparse.Namespace, reward: RewardFunction) -> Path:
    """Write the model's answers to a file of predictions, and return its path."""
    from orarl.inference.chat_server import ChatServer
    from orarl.inference.local_model import LocalModel
    from orarl.integrations.verl_plugin.checkpoints import find_actor, merge

    if options.tokenizer and not options.server:
        raise OraRLError("--tokenizer describes the model behind --server. A local model has its own.")
    questions = read_questions(options.data, Keys(options.prompt_key, options.image_key, options.video_key))
    # A task that nothing can score must show before any answer is paid for.
    Measures(reward).add({q.fields["data_source"]: q.with_empty_answer() for q in questions}.values())

    actor = None if options.server else find_actor(options.model)
    settings = options.chat_template_kwargs, options.max_tokens
    # Every prediction records these, so that a later command never goes on with another model's answers.
    stamp = {"model": str(actor or options.model), "max_tokens": options.max_tokens}
    stamp |= {"chat_template_kwargs": json.dumps(options.chat_template_kwargs, sort_keys=True)}
    stamp["weights"] = digest(options.server or _describe_files(actor or Path(os.path.expanduser(options.model))))
    block = None
    if options.tokenizer:
        limit = ResponseLimit(options.tokenizer, sys.maxsize, options.chat_template_kwargs, options.trust_remote_code)
        block = limit.form.block
        stamp["think_block"] = block.value
    fingerprint = digest([stamp, [question.fields for question in questions]])
    out = options.out or Path("outputs/eval", f"{options.data[0].stem}-{fingerprint}.jsonl")
    with contextlib.ExitStack() as stack:

        def locate() -> str:
            if actor is None:
                return os.path.expanduser(options.model)
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix=".orarl-", dir=out.parent))
            return str(merge(actor, Path(scratch), options.trust_remote_code))

        model: ChatServer | LocalModel
        if options.server:
            model = connect(options, options.model, temperature=0, block=block)
        else:
            model = LocalModel(locate, "model", *settings, options.trust_remote_code, skips_special_tokens=True)
        known = [{FORMAT_KEY: FORMAT, "think_block": None, **stamp, **question.fields} for question in questions]
        chats = [question.chat for question in questions]

        def remark() -> dict[str, bool]:
            remarks = {_WITH_REASONING: bool(options.server), IN_THINK_BLOCK: model.opens_think_block()}
            return {name: True for name, holds in remarks.items() if holds}

        rows = write_answers(out, chats, known, model, options.batch_size, remark)
    message = f"{out} holds the {len(rows)} answers."
    if cut := sum(not row["finished"] for row in rows):
        message += f" --max-tokens {options.max_tokens} cut off {cut}."
    if options.server and (earlier := sum(_WITH_REASONING not in row for row in rows)):
        message += (
            f" An earlier version of orarl stored {earlier} of them, without any reasoning that the server returned "
            "apart. If the server has a reasoning parser, remove the file and run this again."
        )
    show([message])
    return out


def _describe_files(folder: Path) -> list[Any]:
    """Return the name, size and time of each file of weights, so that new weights in a folder get new answers."""
    files = sorted(path for path in folder.iterdir() if path.suffix in _WEIGHTS) if os.path.isdir(folder) else []
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]


def _as_fractions(results: Results) -> dict[str, dict[str, float]]:
    fractions: dict[str, dict[str, float]] = {task: {} for task in results}
    for task, metrics in results.items():
        for name, estimate in metrics.items():
            fractions[task] |= {name: estimate.mean, f"{name}_low": estimate.low, f"{name}_high": estimate.high}
    return fractions


def _describe(results: Results, has_lenient: bool) -> Iterator[str]:
    def cells(estimate: Estimate | None) -> list[str]:
        return [f"{estimate.mean:.3f}", f"{estimate.low:.3f} to {estimate.high:.3f}"] if estimate else ["", ""]

    interval = f"{CONFIDENCE:.0%} interval"
    header = ["task", "metric", "value", interval, "rows", *(["lenient", interval] if has_lenient else [])]
    rows = [
        [task, name, *cells(estimate), estimate.rows, *(cells(metrics.get(LENIENT + name)) if has_lenient else [])]
        for task, metrics in results.items()
        for name, estimate in metrics.items()
        if not name.startswith(LENIENT)
    ]
    return table(header, rows)
