"""Loads a run's reward function, and calls it in this process with the arguments that its host would give it."""

import asyncio
import atexit
import functools
import importlib
import importlib.util
import inspect
import math
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from orarl.errors import OraRLError, suggest
from orarl.rewards.failures import HangCounter, as_score, check_signature, time_limit
from orarl.rewards.stock_formats import StockFormat, find_stock_format
from orarl.samples.sample import Sample, ground_truth, is_prepared
from orarl.tasks.registry import compute_score, find_family

Function = Callable[..., Any]


@dataclass
class RewardFunction:
    """A reward function with verl's signature. `EasyR1RewardFunction` adapts the other host's."""

    function: Function | None  # None stands for our function on the samples of our tasks, and verl's on the others
    options: Mapping[str, Any] = field(default_factory=dict)  # further keyword arguments
    load_verl_function: Callable[[], Function] | None = None  # needed only where `function` is None
    needs_reward_model: bool = False  # It can then score only in a step, once the host has started that model.
    timeout: float = 0  # The seconds that one call may take. With 0 there is no limit.
    hangs: HangCounter = field(default_factory=HangCounter)

    def resolve(self, sample: Sample) -> Function:
        """Return the Python function that scores this sample."""
        if self.function is not None:
            return self.function
        has_task = find_family(sample.get("data_source"), sample.get("extra_info") or {}) is not None
        if is_prepared(sample) or (has_task and self.stock_format(sample) is None):
            return compute_score
        assert self.load_verl_function is not None
        return self.load_verl_function()

    def is_ours(self, sample: Sample) -> bool:
        return self.resolve(sample) is compute_score

    def stock_format(self, sample: Sample) -> StockFormat | None:
        """Return the answer format of the host's own reward function for this sample, if the host has one."""
        return find_stock_format(str(sample.get("data_source")))

    def known_range(self, sample: Sample) -> tuple[float, float] | None:
        """Return the range of the scores if this is the host's own function. A user's function may have any range."""
        stock = self.stock_format(sample)
        is_stock = getattr(self.function, "__module__", None) == "verl.utils.reward_score"
        return stock.reward_range if is_stock and stock is not None else None

    def score(self, sample: Sample, response: str) -> float:
        """Return the response's score, or raise if the function gives it none."""
        return self.score_with_parts(sample, response)[0]

    def score_with_parts(self, sample: Sample, response: str) -> tuple[float, dict[str, float]]:
        """Also return the finite numbers that the function gives under further keys, such as `acc`."""
        with self.hangs.watching(), time_limit(self.timeout):
            result = self._call(sample, response)
            if not isinstance(result, dict):
                return as_score(result), {}
            parts = {str(key): float(part) for key, part in result.items() if isinstance(part, Real | np.bool_)}
            return as_score(result["score"]), {k: v for k, v in parts.items() if k != "score" and math.isfinite(v)}

    def _call(self, sample: Sample, response: str) -> Any:
        """Call the function as verl's `naive` reward manager does."""
        try:
            return call_without_exit(
                self.resolve(sample),
                data_source=sample.get("data_source"),
                solution_str=response,
                ground_truth=ground_truth(sample),
                extra_info={**(sample.get("extra_info") or {}), "num_turns": 2, "rollout_reward_scores": {}},
                **self.options,
            )
        except TypeError:
            check_signature(self.resolve(sample), self.options)
            raise


def call_without_exit(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Return a reward function's result. Its `exit()` becomes an error, or else a check would end as if it passed."""
    try:
        result = function(*args, **kwargs)
        return shared_event_loop().run_until_complete(result) if inspect.isawaitable(result) else result
    except SystemExit as error:
        raise RuntimeError(f"it called exit({'' if error.code is None else repr(error.code)})") from None


def load_module(path: str) -> Any:
    """Import a Python file, or a module that is named after `pkg://`. This runs its `register_task` calls."""
    try:
        if path.startswith("pkg://"):
            return importlib.import_module(path.removeprefix("pkg://").replace("/", "."))
        file = Path(path.removeprefix("file://"))
        spec = importlib.util.spec_from_file_location(f"orarl_user_{file.stem}", file)
        if spec is None or spec.loader is None:
            raise ImportError("it is not a Python file")
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:  # the user's file may raise anything
        raise OraRLError(f"Cannot load {path}: {type(error).__name__}: {error}") from error
    return module


def find_function(module: Any, path: str, name: str) -> Function:
    function = getattr(module, name, None)
    if not callable(function):
        functions = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise OraRLError(f"{path} has no function {name}. Set --reward-name. {suggest(name, functions)}")
    return function


@functools.cache
def shared_event_loop() -> asyncio.AbstractEventLoop:
    """Return the one loop for all calls, as in verl: a reward function may keep a client that is bound to it."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(DaemonThreads())
    atexit.register(loop.close)
    return loop


class DaemonThreads(ThreadPoolExecutor):
    """Gives each call a thread that Python does not wait for at its exit, because a call may hang or take long."""

    def submit(self, function: Function, /, *args: Any, **kwargs: Any) -> "Future[Any]":
        future: Future[Any] = Future()

        def call() -> None:
            try:
                future.set_result(function(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        future.set_running_or_notify_cancel()
        threading.Thread(target=call, daemon=True).start()
        return future
