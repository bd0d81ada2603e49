"""A tiny Qwen3.5 learns temporal grounding from the pixels of MP4 files, through verl on the CPU.

    python benchmarks/video_learning.py [--methods grpo,auto] [--seeds 0,1]

The starting model knows the answer's format and nothing of the clips. GRPO's learning rate is chosen on
validation clips, and the results come from test clips. They go to outputs/video. After an interruption, the same
command keeps the finished runs.
"""

import argparse
import itertools
import json
from pathlib import Path
from statistics import fmean

from comparing import run_comparison
from hardware import describe_cpu
from video_inputs import SECONDS, write_inputs

from orarl.integrations.launch.local_run import quote
from orarl.tasks.geometry import span_iou

OUT = Path("outputs/video").resolve()
STEPS = 48
RATES = {"grpo": (3e-4, 1e-3, 3e-3), "auto": (3e-3,)}


def score_best_constant(listing: Path) -> float:
    """Return the most that a model can earn without looking."""
    truths = [json.loads(line)["answer"] for line in listing.read_text().splitlines()]
    spans = itertools.combinations(range(SECONDS + 1), 2)
    return max(fmean(span_iou(span, truth) for truth in truths) for span in spans)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--methods", default=",".join(RATES))
    parser.add_argument("--seeds", default="0,1")
    options = parser.parse_args()
    write_inputs(inputs := OUT / "inputs")
    settings = {
        "actor_rollout_ref.model.path": quote(inputs / "model"),
        "data.train_files": quote(inputs / "train.parquet"),
        "data.val_files": quote(inputs / "validation.parquet"),
        "data.train_batch_size": 16,
        "data.max_response_length": 8,
        "data.filter_overlong_prompts": False,
        "trainer.total_training_steps": STEPS,
        "trainer.test_freq": STEPS // 3,
    }
    flags = ["--out", str(OUT / "runs"), "--methods", options.methods, "--test", str(inputs / "test.parquet")]
    flags += ["--seeds", options.seeds, "--jobs", "2"]
    flags += ["--lrs", ",".join(f"{method}={rate}" for method in options.methods.split(",") for rate in RATES[method])]
    run_comparison(flags, "[cpu,tasks]", settings)
    print(f"{describe_cpu()}. The best constant answer earns {score_best_constant(inputs / 'test.jsonl'):.3f}.")


if __name__ == "__main__":
    main()
