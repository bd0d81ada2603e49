"""Writes, measures and scores each sample's oracle for `orarl data check`. It imports verl only for verl's scorers."""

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

from orarl.config import OracleSettings
from orarl.data.audit import Fault
from orarl.data.prepared import is_prepared
from orarl.errors import MissingExtra, OraRLError, excerpt, suggest
from orarl.integrations.oracle_row import build_oracle
from orarl.integrations.oracle_text import Sample, check_oracle_key, find_oracle_text, ground_truth
from orarl.integrations.turns import find_turn_end, starts_in_think_block
from orarl.integrations.verl_plugin.stock_data import find_stock_format
from orarl.integrations.verl_plugin.writers import choose_writer, our_family
from orarl.tasks.registry import compute_score, find_family

Scorer = Callable[..., Any]


@dataclass(frozen=True)
class Reward:
    scorer: Scorer | None  # None chooses ours or verl's, for each sample
    options: Mapping[str, Any]
    full_score: float


class Length:
    """A model's tokenizer, and the response limit of its run."""

    def __init__(self, model: str, max_tokens: int, template_options: Mapping[str, Any], runs_code: bool) -> None:
        from transformers import AutoTokenizer, GenerationConfig

        try:
            self.tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=runs_code)
        except (OSError, ValueError) as error:
            raise OraRLError(f"Cannot load the tokenizer of {model}: {error}") from None
        try:
            generation = GenerationConfig.from_pretrained(model)
        except OSError:  # not every model has one
            generation = None
        self.turn_end, self.max_tokens = find_turn_end(self.tokenizer, generation), max_tokens
        self.in_think_block = starts_in_think_block(self.tokenizer, template_options)


class OracleJudge:
    def __init__(self, reward: Reward, settings: OracleSettings, length: Length | None) -> None:
        self._reward, self._settings, self._length = reward, settings, length
        self._layouts: dict[tuple[str, ...], Sample] = {}  # a sample of each set of columns
        self.scorers: set[str] = set()

    def judge(self, sample: Sample, is_trained: bool) -> Fault | None:
        """An oracle of validation data is never used, but one that fails shows that no answer can score."""
        scorer, length = self._choose_scorer(sample), self._length
        self.scorers.add(f"{scorer.__module__}.{getattr(scorer, '__name__', 'compute_score')}")
        self._layouts.setdefault((*sample, *(sample.get("extra_info") or ())), sample)
        writer = choose_writer(sample, scorer, length is not None and length.in_think_block)
        if not (source := find_oracle_text(sample, self._settings, writer)).text:
            return "oracle_missing", source.origin
        response, named = source.text, f"the oracle {excerpt(source.text)}, from {source.origin},"
        if length is not None:
            limit = length.max_tokens if is_trained else sys.maxsize
            oracle = build_oracle("", source, length.tokenizer, length.turn_end, limit)
            if oracle.fault is not None:
                return f"oracle_{oracle.fault.value}", f"{named} {oracle.reason}"
            response = length.tokenizer.decode(oracle.token_ids, skip_special_tokens=True)
        try:
            score = self._score(scorer, sample, response)
        except MissingExtra:
            raise
        except Exception as error:  # the user's function may raise anything
            return "reward_failed", f"{named} makes the reward function raise {excerpt(error)}"
        if not score >= self._reward.full_score - 1e-6:
            return "oracle_below_full_score", f"{named} scores {score:.4g}"
        return None

    def scores_with_our_tasks(self, sample: Sample) -> bool:
        return our_family(sample, self._choose_scorer(sample)) is not None

    def finish(self) -> None:
        check_oracle_key(self._layouts.values(), self._settings)

    def _choose_scorer(self, sample: Sample) -> Scorer:
        if self._reward.scorer is not None:
            return self._reward.scorer
        name = str(sample.get("data_source"))
        is_ours = is_prepared(sample) or (
            not find_stock_format(name) and find_family(name, sample.get("extra_info") or {})
        )
        return compute_score if is_ours else _verl_scorer()

    def _score(self, scorer: Scorer, sample: Sample, response: str) -> float:
        """As verl's `naive` reward manager calls it."""
        extra_info = copy.copy(sample.get("extra_info") or {}) | {"num_turns": 2, "rollout_reward_scores": {}}
        result = scorer(
            data_source=sample.get("data_source"),
            solution_str=response,
            ground_truth=ground_truth(sample),
            extra_info=extra_info,
            **self._reward.options,
        )
        result = _event_loop().run_until_complete(result) if inspect.isawaitable(result) else result
        return float(result["score"] if isinstance(result, dict) else result)


def load_scorer(path: str, name: str) -> Scorer:
    """`path` and `name` as in verl's `reward.custom_reward_function`."""
    module = load_module(path)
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
def _verl_scorer() -> Scorer:
    if importlib.util.find_spec("verl") is None:
        raise MissingExtra("verl", "Without --reward, scoring data that has none of orarl's tasks")
    from verl.utils.reward_score import default_compute_score

    return default_compute_score


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, as in verl: a reward function may keep a client that is bound to it."""
    loop = asyncio.new_event_loop()
    atexit.register(loop.close)
    return loop
