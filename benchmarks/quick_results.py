"""Runs a task's comparison in the quick loop, and logs it as `orarl compare` would, so that one report reads both."""

import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from quick_loop import SECTIONS, Progress, QuickLoop

from orarl.evaluation.comparison.trials import FINISHED, METRICS, Trial

SEEDS = range(5)
VALIDATIONS = 8  # in each run, after the one at its start


def run_quickly(name: str, chosen: Mapping[str, Any], out: Path) -> None:
    """`chosen` holds the task's `steps` and each method's `rates`. A finished run is not repeated."""
    loop, steps = QuickLoop(name, "test"), chosen["steps"]
    for seed, (method, rate) in itertools.product(SEEDS, chosen["rates"].items()):
        trial = Trial(method, seed, rate, is_sweep=False, arguments=[], status=FINISHED)
        if Trial.load(out / trial.name) is not None:
            continue
        lines = [{"step": 0, "data": {"val-core/test/reward/mean@1": loop.validate(loop.start)}}]
        for step, (model, metrics) in enumerate(itertools.islice(_train(loop, method, chosen, seed), steps), 1):
            if step % (steps // VALIDATIONS) == 0:
                metrics["val-core/test/reward/mean@1"] = loop.validate(model)
            lines.append({"step": step, "data": metrics})
        (out / trial.name).mkdir(parents=True, exist_ok=True)
        (out / trial.name / METRICS).write_text("".join(f"{json.dumps(line)}\n" for line in lines))
        trial.save(out / trial.name)


def _train(loop: QuickLoop, method: str, chosen: Mapping[str, Any], seed: int) -> Iterator[Progress]:
    rates, model = chosen["rates"], loop.start
    if method == "sft_grpo":
        first_stage = loop.train(model, SECTIONS["sft"], rates["sft"], seed)
        for progress in itertools.islice(first_stage, chosen["steps"] // 2):
            model = progress.model
            yield Progress(model, {})  # SFT needs no sampled token.
        yield from loop.train(model, SECTIONS["grpo"], rates[method], seed, skipped_steps=chosen["steps"] // 2)
    else:
        yield from loop.train(model, SECTIONS[method], rates[method], seed)
