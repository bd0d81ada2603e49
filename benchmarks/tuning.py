"""Chooses each method's learning rate on validation prompts, in the quick loop.

    python benchmarks/tuning.py [--data FOLDER] TASK ...

A sweep starts at the task's usual rate, and goes on until the rates on both sides of its best are worse. SFT then GRPO
has SFT's best rate in its first stage. Only the RL rate of `auto` is tuned. Each result goes to results/tuning.json as
soon as it is known, and is not measured again.
"""

import argparse
import functools
import gc
import logging
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

from learning_inputs import TASKS
from quick_loop import AUTO, Inputs, QuickRun
from stored_results import TUNING, best_rate

RATES = [float(f"{digit}e{exponent}") for exponent in range(-7, -1) for digit in (1, 3)]
SEEDS = (10, 11, 12)  # The runs that count have others.
_QUICKER = 0.7  # The quick loop makes as many steps as verl in about this share of the time.


class Tuner:
    def __init__(self, name: str, data: Path | None) -> None:
        self._name, self._task, self._inputs = name, TASKS[name], Inputs(name, data)
        self._seeds = SEEDS[:1] if self._task.is_pretrained else SEEDS

    def tune(self) -> None:
        usual = self._task.usual_rate
        after_sft = RATES[RATES.index(usual) - 2] if self._task.is_pretrained else usual
        if "grpo" in self._task.methods:
            self._sweep("grpo", usual, lambda rate, seed: self._begin({}, False, seed).finish(rate))
        if "sft" in self._task.methods:
            sft_rate = RATES[RATES.index(usual) + 2]
            self._sweep("sft", sft_rate, lambda rate, seed: self._begin(_sft(1, rate), False, seed).finish(0))
            sft = functools.cache(lambda seed: self._begin(_sft(0.5, best_rate(self._name, "sft")), False, seed))
            self._sweep("sft_grpo", after_sft, lambda rate, seed: sft(seed).finish(rate))
            sft.cache_clear()
        imitated = functools.cache(lambda seed: self._begin(AUTO, True, seed))
        self._sweep("auto", after_sft, lambda rate, seed: imitated(seed).finish(rate))

    def _begin(self, section: dict[str, Any], uses_oracles: bool, seed: int) -> QuickRun:
        limit = {"time": {"limit": self._task.seconds * _QUICKER}} if not self._task.steps else {}
        return QuickRun(self._inputs, section | limit, uses_oracles, seed, self._task.steps)

    def _sweep(self, method: str, first: float, train: Callable[[float, int], float]) -> None:
        while True:
            known = TUNING.read().get(self._name, {}).get(method, {})
            place = RATES.index(best_rate(self._name, method) if known else first)
            near = [RATES[n] for n in (place, place + 1, place - 1) if 0 <= n < len(RATES)]
            if (rate := next((rate for rate in near if f"{rate:g}" not in known), None)) is None:
                return
            reward = round(fmean(train(rate, seed) for seed in self._seeds), 3)
            gc.collect()  # A finished run holds gigabytes in cycles.
            TUNING.put([self._name, method, f"{rate:g}"], reward)
            print(self._name, method, f"{rate:g}", reward, flush=True)


def _sft(share: float, rate: float) -> dict[str, Any]:
    return {"imitation": {"share": float(share), "lr": rate}}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=TASKS, metavar="TASK")
    parser.add_argument("--data", type=Path, help="the folder of the public data")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("orarl.training.imitation").setLevel(logging.INFO)
    for name in options.tasks:
        Tuner(name, options.data).tune()
