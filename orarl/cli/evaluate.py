"""Runs `orarl eval`, which scores predictions, or first has a model make them."""

import argparse
import contextlib
import json
import sys
from collections.abc import Iterator, Mapping

from orarl.cli.answering import follow_the_run, predict
from orarl.cli.rewards import load_reward
from orarl.cli.terminal import show, table
from orarl.errors import OraRLError
from orarl.evaluation.scoring.measures import CONFIDENCE, LENIENT, Estimate, Measures
from orarl.evaluation.scoring.predictions import QUESTION, read_predictions
from orarl.integrations.verl_plugin.checkpoints import find_actor
from orarl.tasks.registry import TASKS
from orarl.training.run_record import FILE, RunRecord

Results = Mapping[str, Mapping[str, Estimate]]


def run_eval(options: argparse.Namespace) -> int:
    given = {name for name in ("predictions", "model", "data") if getattr(options, name)}
    if given not in ({"predictions"}, {"model", "data"}):
        raise OraRLError("Give either --predictions FILE, or --model MODEL and --data FILE.")
    if options.predictions and options.samples > 1:
        raise OraRLError(
            f"--samples is for --model. In a file, give the responses to one question the same {QUESTION}."
        )
    actor = find_actor(options.model) if options.model and not options.server else None
    unanswered = ""
    with contextlib.redirect_stdout(sys.stderr):  # a reward function may print
        if actor is not None and (record := RunRecord.load(actor / FILE)) is not None:
            follow_the_run(options, record)
        reward = load_reward(options)
        measures = Measures(reward, options.lenient, options.full_score)
        for path in options.predictions or ():
            measures.add(read_predictions(path, options.decimal_mark))
        if options.model:
            predictions, unanswered = predict(options, reward, actor)
            measures.add(predictions)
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
    if unanswered:
        notes.append(f"orarl: These scores count each missing answer as an empty one. {unanswered}")
    if notes:
        show(notes, sys.stderr)
    return 1 if unanswered else 0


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
