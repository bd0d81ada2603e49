"""Which writer makes a sample's oracle. One `data_source` can mean different formats to different reward functions."""

import functools
import sys
from typing import Any

from orarl.data.samples import Sample, ground_truth
from orarl.data.schema import is_prepared
from orarl.oracles.finding import Writer
from orarl.rewards.easyr1_reward import EasyR1Scorer
from orarl.rewards.stock_formats import find_stock_format
from orarl.tasks.registry import BUILT_IN, TASKS, compute_score, find_family, read_truth


def choose_writer(sample: Sample, scorer: Any, in_think_block: bool) -> Writer | None:
    if (family := our_family(sample, scorer)) is not None:
        task, name = TASKS[family], sample.get("data_source")
        return lambda row: task.oracle(read_truth(task, ground_truth(row), row.get("extra_info") or {}, name))
    stock = scorer.stock if isinstance(scorer, EasyR1Scorer) else find_stock_format(str(sample.get("data_source")))
    return None if stock is None else functools.partial(stock.write, in_think_block=in_think_block)


def known_range(sample: Sample, scorer: Any) -> tuple[float, float] | None:
    """Of a host's own reward function."""
    if isinstance(scorer, EasyR1Scorer):
        return scorer.stock.reward_range if scorer.stock else None
    is_verls = getattr(scorer, "__module__", None) == "verl.utils.reward_score"
    return stock.reward_range if is_verls and (stock := find_stock_format(str(sample.get("data_source")))) else None


def our_family(sample: Sample, scorer: Any) -> str | None:
    """The task by which `scorer` reads the sample, if one of ours or one that the user registered.

    A user's own function may have its own format under a name as plain as `video_qa`, so a name alone is not enough.
    """
    name = str(sample.get("data_source"))
    family = find_family(name, sample.get("extra_info") or {})
    if family is None or is_prepared(sample) or scorer is compute_score:
        return family
    if isinstance(scorer, EasyR1Scorer):
        return family if scorer.is_ours else None
    if find_stock_format(name) is not None:
        return None
    is_registered = name in TASKS and (TASKS[name] is not BUILT_IN.get(name) or name == "temporal_grounding")
    return family if is_registered or _imports_ours(scorer) else None


@functools.lru_cache(8)
def _imports_ours(scorer: Any) -> bool:
    names = getattr(scorer, "__globals__", {}).values()
    return any(value is sys.modules["orarl"] or value is compute_score for value in names)
