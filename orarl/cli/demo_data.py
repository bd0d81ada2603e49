"""The demo's task: a timeline in words stands in for a video, and the model says when one action happens."""

import random
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

INSTRUCTION = "Reply as <answer>start to end</answer>."  # short, because the CPU pays for every token
ACTIONS = ("walk", "sit", "eat", "run", "jump", "read", "cook", "swim", "talk", "wave")
LAST_SECOND = 9


def write_demo_data(train_file: Path, held_out_file: Path, train_rows: int = 512, held_out_rows: int = 64) -> None:
    """Write both files in verl's layout. They are the same on every run, and share no timeline."""
    rng = random.Random(0)
    rows: dict[str, dict[str, Any]] = {}
    while len(rows) < train_rows + held_out_rows:
        cuts = [0, *sorted(rng.sample(range(1, LAST_SECOND + 1), 3))]
        spans = {action: cuts[place : place + 2] for place, action in enumerate(rng.sample(ACTIONS, 3))}
        timeline = ", ".join(f"{action} {start} to {end}" for action, (start, end) in spans.items())
        action = rng.choice(list(spans))
        rows.setdefault(timeline, _row(f"{timeline}. When: {action}?", spans[action], index=len(rows)))
    table = pyarrow.Table.from_pylist(list(rows.values()))
    pyarrow.parquet.write_table(table.slice(0, train_rows), train_file)
    pyarrow.parquet.write_table(table.slice(train_rows), held_out_file)


def _row(question: str, span: list[int], index: int) -> dict[str, Any]:
    return {
        "data_source": "temporal_grounding",
        "prompt": [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": question}],
        "reward_model": {"style": "rule", "ground_truth": str(span)},
        "extra_info": {"index": index},
    }
