"""`orarl eval`: scores predictions, or first has a model make them."""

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
from orarl.cli.terminal import show, table
from orarl.data.schema import FORMAT_KEY
from orarl.data.verl_layout import Keys
from orarl.errors import OraRLError
from orarl.evaluation.scoring.measures import CONFIDENCE, Estimate, Measures
from orarl.evaluation.scoring.predictions import FORMAT, read_predictions
from orarl.rewards.reward_function import RewardFunction
from orarl.tasks.registry import TASKS

Results = Mapping[str, Mapping[str, Estimate]]
_WEIGHTS = (".safetensors", ".bin", ".pt")


def run_eval(options: argparse.Namespace) -> int:
    if bool(options.predictions) == bool(options.model or options.data) or bool(options.model) != bool(options.data):
        raise OraRLError("Give either --predictions FILE, or --model MODEL and --data FILE.")
    with contextlib.redirect_stdout(sys.stderr):  # a reward function may print
        measures = Measures(reward := load_reward(options))
        for path in options.predictions or [_predict(options, reward)]:
            measures.add(read_predictions(path))
    if not (results := measures.estimate()):
        raise OraRLError(f"There is no prediction in {', '.join(map(str, options.predictions))}.")

    notes = [f"{task}: {TASKS[task].unmeasured}" for task in results if task in TASKS and TASKS[task].unmeasured]
    for task, found in measures.unusable.describe().items():
        notes.append(f"{task}: {found['rows']} unusable annotation(s) score 0. For example, {found['examples'][0]}.")
    show([json.dumps(_as_fractions(results), indent=2)] if options.json else _describe(results))
    if notes:
        show(notes, sys.stderr)
    return 0


def _predict(options: argparse.Namespace, reward: RewardFunction) -> Path:
    from orarl.evaluation.scoring.questions import digest, read_questions
    from orarl.inference.answers import Answerer, write_answers
    from orarl.inference.chat_server import ChatServer
    from orarl.inference.greedy import GreedyModel
    from orarl.integrations.verl_plugin.checkpoints import find_actor, merge

    questions = read_questions(options.data, Keys(options.prompt_key, options.image_key, options.video_key))
    # A task that nothing can score must show before any answer is paid for.
    Measures(reward).add({q.fields["data_source"]: q.answered("") for q in questions}.values())

    actor = None if options.server else find_actor(options.model)
    settings = options.chat_template_kwargs, options.max_tokens
    stamp = {"model": str(actor or options.model), "max_tokens": options.max_tokens}
    stamp |= {"chat_template_kwargs": json.dumps(options.chat_template_kwargs, sort_keys=True)}
    stamp["weights"] = digest(options.server or _describe_files(actor or Path(options.model).expanduser()))
    out = options.out or Path(
        "outputs/eval", f"{options.data[0].stem}-{digest([stamp, [q.fields for q in questions]])}.jsonl"
    )
    with contextlib.ExitStack() as stack:

        def locate() -> str:
            if actor is None:
                return os.path.expanduser(options.model)
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix=".orarl-", dir=out.parent))
            return str(merge(actor, Path(scratch), options.trust_remote_code))

        model: Answerer
        if options.server:
            model = ChatServer(options.server, options.model, _read_key(options.api_key_env), *settings)
        else:
            model = GreedyModel(locate, "model", *settings, options.trust_remote_code, skips_special_tokens=True)
        known = [{FORMAT_KEY: FORMAT, **stamp, **question.fields} for question in questions]
        rows = write_answers(out, [question.chat for question in questions], known, model, options.batch_size)
    cut = sum(not row["finished"] for row in rows)
    show([f"{out} holds the {len(rows)} answers." + f" --max-tokens {options.max_tokens} cut off {cut}." * bool(cut)])
    return out


def _describe_files(folder: Path) -> list[Any]:
    """So that new weights in an old folder get new answers."""
    files = sorted(path for path in folder.iterdir() if path.suffix in _WEIGHTS) if os.path.isdir(folder) else []
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]


def _read_key(variable: str | None) -> str | None:
    if variable is not None and not os.environ.get(variable):
        raise OraRLError("--api-key-env takes the name of an environment variable, and that one is not set.")
    return variable and os.environ[variable].strip()


def _as_fractions(results: Results) -> dict[str, dict[str, float]]:
    return {
        task: {
            name + end: value
            for name, own in metrics.items()
            for end, value in zip(("", "_low", "_high"), own, strict=False)
        }
        for task, metrics in results.items()
    }


def _describe(results: Results) -> Iterator[str]:
    rows = [
        [task, name, f"{own.mean:.3f}", f"{own.low:.3f} to {own.high:.3f}", own.rows]
        for task, metrics in results.items()
        for name, own in metrics.items()
    ]
    return table(["task", "metric", "value", f"{CONFIDENCE:.0%} interval", "rows"], rows)
