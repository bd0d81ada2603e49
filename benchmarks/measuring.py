"""Timing, peak memory, and their spread. It imports only torch."""

import argparse
import itertools
import json
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import torch
from hardware import describe_cpu

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def describe_device() -> str:
    return f"{torch.cuda.get_device_name() if DEVICE == 'cuda' else describe_cpu()}, torch {torch.__version__}"


def card_gib() -> float:
    """Return the GPU's memory, or 0 on a CPU."""
    return torch.cuda.get_device_properties(0).total_memory / 2**30 if DEVICE == "cuda" else 0


def make_parser(description: str | None) -> argparse.ArgumentParser:
    """Make a parser with the options that scripts/test_gpu.sh gives every benchmark."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="take sizes that only show that it runs")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the speed-ups there too, as JSON")
    return parser


def save_speed_ups(path: Path | None, speed_ups: Mapping[str, float], size: str) -> None:
    if path is not None:
        path.write_text(json.dumps({name: {"speed_up": value, "size": size} for name, value in speed_ups.items()}))


def time_in_turns(ways: Mapping[str, Callable[[], Any]], repeats: int) -> dict[str, list[float]]:
    """Seconds, after one turn to warm up. Taking turns spreads any drift of the machine over all of them."""
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for _, (name, way) in itertools.product(range(repeats + 1), ways.items()):
        start = _now()
        way()
        seconds[name].append(_now() - start)
    return {name: values[1:] for name, values in seconds.items()}


def peak_bytes(way: Callable[[], Any]) -> int:
    """Return the peak memory of the tensors that the call makes, above that of those that exist already."""
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        way()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        way()
    results: Any = profile.profiler
    events = sorted((e.start_ns(), e.nbytes()) for e in results.kineto_results.events() if e.name() == "[memory]")
    return max(itertools.accumulate(size for _, size in events))


def spread(values: Sequence[float], scale: float = 1) -> str:
    """Describe the values by their median and their range."""
    middle, low, high = (float(f"{scale * pick(values):.3g}") for pick in (median, min, max))
    return f"{middle:g} ({low:g} to {high:g})"


def _now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()
