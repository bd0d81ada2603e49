"""Reward functions, loaded and called as verl does."""

import asyncio
import atexit
import copy
import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orarl.data.samples import Sample, ground_truth
from orarl.data.schema import is_prepared
from orarl.errors import OraRLError, suggest
from orarl.rewards.stock_formats import find_stock_format
from orarl.tasks.registry import compute_score, find_family

Scorer = Callable[..., Any]


@dataclass(frozen=True)
class Reward:
    scorer: Scorer | None  # None chooses ours or verl's, for each sample
    options: Mapping[str, Any]
    load_host_scorer: Callable[[], Scorer]  # called only for data that has none of our tasks

    def choose(self, sample: Sample) -> Scorer:
        if self.scorer is not None:
            return self.scorer
        name = str(sample.get("data_source"))
        is_ours = is_prepared(sample) or (
            not find_stock_format(name) and find_family(name, sample.get("extra_info") or {})
        )
        return compute_score if is_ours else self.load_host_scorer()

    def score(self, sample: Sample, response: str) -> float:
        """As verl's `naive` reward manager calls it."""
        extra_info = copy.copy(sample.get("extra_info") or {}) | {"num_turns": 2, "rollout_reward_scores": {}}
        result = self.choose(sample)(
            data_source=sample.get("data_source"),
            solution_str=response,
            ground_truth=ground_truth(sample),
            extra_info=extra_info,
            **self.options,
        )
        result = _event_loop().run_until_complete(result) if inspect.isawaitable(result) else result
        return float(result["score"] if isinstance(result, dict) else result)


def load_scorer(path: str, name: str) -> Scorer:
    """`path` and `name` as in verl's `reward.custom_reward_function`."""
    return find_function(load_module(path), path, name)


def find_function(module: Any, path: str, name: str) -> Scorer:
    if not callable(scorer := getattr(module, name, None)):
        functions = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise OraRLError(f"{path} has no function {name}. Set --reward-name. {suggest(name, functions)}")
    return scorer


def load_module(path: str) -> Any:
    """A Python file, or `pkg://` and a module's name."""
    try:
        if path.startswith("pkg://"):
            return importlib.import_module(path.removeprefix("pkg://").replace("/", "."))
        file = Path(path.removeprefix("file://"))
        if (spec := importlib.util.spec_from_file_location(f"orarl_user_{file.stem}", file)) is None or not spec.loader:
            raise ImportError("it is not a Python file")
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except Exception as error:  # the user's file may raise anything
        raise OraRLError(f"Cannot load {path}: {type(error).__name__}: {error}") from error
    return module


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, as in verl: a reward function may keep a client that is bound to it."""
    loop = asyncio.new_event_loop()
    atexit.register(loop.close)
    return loop
