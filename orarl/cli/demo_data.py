"""Writes the demo's data: a timeline in words stands in for a video, and the model says when one action happens."""

import random
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

INSTRUCTION = "Reply as <answer>start to end</answer>."  # short, because the CPU pays for every token
ACTIONS = ("walk", "sit", "eat", "run", "jump", "read", "cook", "swim", "talk", "wave")
LAST_SECOND = 9
TRAIN_SAMPLES, HELD_OUT_SAMPLES = 512, 64


def write_demo_data(train_file: Path, held_out_file: Path) -> None:
    """Write both files in verl's layout. They are the same on every run, and share no timeline."""
    rng = random.Random(0)
    samples: dict[str, dict[str, Any]] = {}
    while len(samples) < TRAIN_SAMPLES + HELD_OUT_SAMPLES:
        cuts = [0, *sorted(rng.sample(range(1, LAST_SECOND + 1), 3))]
        spans = {action: cuts[place : place + 2] for place, action in enumerate(rng.sample(ACTIONS, 3))}
        timeline = ", ".join(f"{action} {start} to {end}" for action, (start, end) in spans.items())
        action = rng.choice(list(spans))
        question = f"{timeline}. When: {action}?"
        sample = {
            "data_source": "temporal_grounding",
            "prompt": [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": question}],
            "reward_model": {"style": "rule", "ground_truth": str(spans[action])},
            "extra_info": {"index": len(samples)},
        }
        samples.setdefault(timeline, sample)
    table = pyarrow.Table.from_pylist(list(samples.values()))
    pyarrow.parquet.write_table(table.slice(0, TRAIN_SAMPLES), train_file)
    pyarrow.parquet.write_table(table.slice(TRAIN_SAMPLES), held_out_file)
