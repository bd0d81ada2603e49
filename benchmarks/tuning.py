"""Chooses each task's number of steps and each method's learning rate, on validation data and without verl.

    python benchmarks/tuning.py [TASK ...]

The baselines alone decide a task's length: it is the shortest at which the better of GRPO and SFT comes within 0.05 of
the best that either reaches. A sweep grows until the two rates below its choice and the one above are worse. The
choices and their sweeps go to learning_settings.json, which learning.py reads.
"""

import functools
import itertools
import json
import logging
import sys
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Any

from filelock import FileLock
from learning_inputs import OUT, SETTINGS, TASKS
from quick_loop import SECTIONS, QuickLoop

RATES = [float(f"{digit}e{exponent}") for exponent in range(-8, 0) for digit in (1, 3)]
SEEDS = (10, 11)  # The runs that count have others.
NEAR_THE_BEST = 0.05


class Tuner:
    def __init__(self, name: str) -> None:
        self._task, self._loop = TASKS[name], QuickLoop(name)
        self._seeds = SEEDS[:1] if self._task.is_pretrained else SEEDS
        middle = RATES.index(self._task.usual_rate)
        self._first_rates = RATES[middle - 1 : middle + 2]

    def choose_length(self) -> tuple[int, dict[int, float]]:
        """Return the length, and the baselines' best validation reward at each length that was tried."""
        runs = [self._train(method, rate, SEEDS[0]) for method in ("grpo", "sft") for rate in self._first_rates]
        best: dict[int, float] = {}
        while True:
            length = 2 * max(best, default=2)
            best[length] = max(self._loop.validate(_advance(run, length - max(best, default=0))) for run in runs)
            chosen = min(steps for steps, reward in best.items() if reward >= max(best.values()) - NEAR_THE_BEST)
            if length >= self._task.shortest_sweep and chosen < length:
                return chosen, best

    def sweep(self, start: Callable[[float, int], Iterator[Any]], steps: int) -> dict[float, float]:
        """Return the validation reward of each rate that was tried, with the best first. `start` begins a run."""
        rewards: dict[float, float] = {}
        wanted = self._first_rates
        while wanted:
            for rate in wanted:
                rewards[rate] = fmean(self._finish(start(rate, seed), steps) for seed in self._seeds)
            place = RATES.index(max(rewards, key=rewards.__getitem__))
            wanted = [rate for rate in RATES[max(place - 2, 0) : place + 2] if rate not in rewards]
        return dict(sorted(rewards.items(), key=lambda item: -item[1]))

    def tune(self) -> dict[str, Any]:
        steps, lengths = self.choose_length()
        sweeps = {}
        for method in SECTIONS:
            if method != "auto_stuck" or self._task.family == "span":  # It differs only where rewards are graded.
                sweeps[method] = self.sweep(functools.partial(self._train, method), steps)
        sft_rate = next(iter(sweeps["sft"]))
        after_sft = {seed: _advance(self._train("sft", sft_rate, seed), steps // 2) for seed in self._seeds}
        sweeps["sft_grpo"] = self.sweep(lambda rate, seed: self._train("grpo", rate, seed, after_sft[seed]), steps // 2)
        return {
            "steps": steps,
            "rates": {method: next(iter(rewards)) for method, rewards in sweeps.items()},
            "reward_by_length": _rounded(lengths),
            "reward_by_rate": {method: _rounded(rewards) for method, rewards in sweeps.items()},
        }

    def _train(self, method: str, rate: float, seed: int, start: Any = None) -> Iterator[Any]:
        return self._loop.train(start or self._loop.start, SECTIONS[method], rate, seed)

    def _finish(self, run: Iterator[Any], steps: int) -> float:
        """Return the mean of two late validations, since a single one varies much from step to step."""
        last_part = max(steps // 4, 1)
        return fmean(self._loop.validate(_advance(run, count)) for count in (steps - last_part, last_part))


def _advance(run: Iterator[Any], steps: int) -> Any:
    """Take this many more steps, and return the model."""
    return next(itertools.islice(run, steps - 1, None))


def _rounded(rewards: dict[Any, float]) -> dict[str, float]:
    return {f"{key:g}": round(reward, 3) for key, reward in sorted(rewards.items())}


if __name__ == "__main__":
    logging.getLogger("orarl").setLevel(logging.ERROR)
    for name in sys.argv[1:] or TASKS:
        chosen = Tuner(name).tune()
        print(name, json.dumps(chosen), flush=True)
        with FileLock(OUT / "settings.lock"):  # Several tasks may be tuned at once.
            settings = json.loads(SETTINGS.read_text()) if SETTINGS.exists() else {}
            SETTINGS.write_text(json.dumps(settings | {name: chosen}, indent=1, sort_keys=True) + "\n")
