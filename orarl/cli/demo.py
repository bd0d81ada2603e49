"""Runs `orarl demo`, a whole training run that fits a laptop.

A timeline in words stands in for a video, and the model says when one action happens.
"""

import argparse
import json
import os
import random
import re
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow
import pyarrow.parquet

from orarl.errors import OraRLError, import_extra
from orarl.integrations.installed_host import require_verl
from orarl.integrations.launch.local_run import make_room, parse_overrides, quote, read_json_lines, run_verl
from orarl.toolkit.report.logs import read_run
from orarl.toolkit.report.page import write_report

INSTRUCTION = "Reply as <answer>start to end</answer>."  # short, because the CPU pays for every token
ACTIONS = ("walk", "sit", "eat", "run", "jump", "read", "cook", "swim", "talk", "wave")
LAST_SECOND = 9
TRAIN_SAMPLES, HELD_OUT_SAMPLES = 512, 64
SUMMARY_VERSION = 1
_MODEL_KEY, _STEPS_KEY = "actor_rollout_ref.model.path", "trainer.total_training_steps"
_OVERRIDE = re.compile(r"(?:\+{1,2}|~)?[A-Za-z_][\w.@]*=|~[A-Za-z_][\w.]*$")
_RESULTS = ("summary.json", "report.html", "verl.log", "metrics.jsonl", "metrics.groups.jsonl")
_DATA_AND_FOLDERS = ("train.parquet", "held_out.parquet", "answers", "checkpoints")

RECIPE = (
    "+orarl=cpu",
    "algorithm.adv_estimator=orarl",
    f"{_MODEL_KEY}=HuggingFaceTB/SmolLM2-135M-Instruct",
    "reward.custom_reward_function.path=pkg://orarl",
    f"{_STEPS_KEY}=12",
    "data.train_batch_size=4",
    "data.max_prompt_length=128",
    "data.max_response_length=16",
    "data.seed=0",
    "actor_rollout_ref.rollout.seed=${data.seed}",
    "actor_rollout_ref.rollout.n=8",
    "actor_rollout_ref.rollout.top_p=0.85",
    "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=16",
    "actor_rollout_ref.actor.ppo_mini_batch_size=${data.train_batch_size}",
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=16",
    "actor_rollout_ref.actor.optim.lr=5e-5",
    "actor_rollout_ref.actor.optim.weight_decay=0",
    "trainer.test_freq=1000000",  # verl validates before the first step and after the last in any case
    "trainer.resume_mode=disable",
    "trainer.logger=[console,file]",
    "hydra.output_subdir=null",
)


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


def run_demo(options: argparse.Namespace) -> int:
    """Run the demo. `options.arguments` holds an optional output folder, and then overrides of the recipe."""
    require_verl("The demo")
    import_extra("matplotlib", "report", "The demo's report")
    arguments = list(options.arguments)
    has_folder = arguments and not _OVERRIDE.match(arguments[0])
    out = Path(arguments.pop(0) if has_folder else "outputs/demo").resolve()
    paths = {
        "data.train_files": out / "train.parquet",
        "data.val_files": out / "held_out.parquet",
        "trainer.validation_data_dir": out / "answers",
        "trainer.default_local_dir": out / "checkpoints",
        "hydra.run.dir": out,
    }
    overrides = [*RECIPE, *(f"{key}={quote(path)}" for key, path in paths.items()), *arguments]
    values = parse_overrides(overrides)
    overrides.append(f"{_MODEL_KEY}={quote(fetch_model(str(values[_MODEL_KEY])))}")

    started = time.monotonic()
    if aside := make_room(out, _RESULTS + _DATA_AND_FOLDERS):
        print(f"Moved the earlier results to {aside}.")
    write_demo_data(out / "train.parquet", out / "held_out.parquet")
    estimator = values["algorithm.adv_estimator"]
    print(f"Training {values[_MODEL_KEY]} with {estimator}. verl's output goes to {out / 'verl.log'}.", flush=True)
    run_verl(overrides, out / "verl.log", out / "metrics.jsonl", values[_STEPS_KEY])
    _report(out, Path(values["trainer.validation_data_dir"]), estimator, time.monotonic() - started)
    write_report([read_run(out / "metrics.jsonl")], out / "report.html")
    print(f"Wrote {out / 'summary.json'} and {out / 'report.html'}.")
    return 0


def fetch_model(name: str) -> str:
    """Return the model's folder. Downloading it here keeps Ray's workers off the network."""
    folder = Path(os.path.expanduser(name))
    if folder.is_dir():
        return str(folder.resolve())
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from transformers.utils import cached_file

    try:
        # Loading fetches just the files that verl will load, also from mirrors that cannot list a repository.
        AutoTokenizer.from_pretrained(name)
        AutoModelForCausalLM.from_pretrained(name)
        return str(Path(cached_file(name, "config.json")).parent)
    except (OSError, ValueError) as error:
        raise OraRLError(f"{name} is no folder, and could not be downloaded from Hugging Face: {error}") from None


def _report(out: Path, answers: Path, estimator: str, seconds: float) -> None:
    dumps = sorted(answers.glob("*.jsonl"), key=lambda path: int(path.stem))  # verl names them by step
    if len(dumps) < 2:
        raise OraRLError("verl did not validate both before and after training. Leave the validation settings on.")
    before, after = (sorted(read_json_lines(dump), key=lambda row: row["input"]) for dump in (dumps[0], dumps[-1]))
    summary = {
        "version": SUMMARY_VERSION,
        "estimator": estimator,
        "steps": int(dumps[-1].stem),
        "before": fmean(row["score"] for row in before),
        "after": fmean(row["score"] for row in after),
        "seconds": round(seconds, 1),
    }
    (out / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")

    question = next((line for line in before[0]["input"].splitlines() if "When:" in line), before[0]["input"])
    print(f"\nA held-out question: {question}  (annotated: {before[0]['gts']})")
    for name, row in (("before", before[0]), ("after", after[0])):
        print(f"  {name:<7}{row['output']!r}  IoU {row['score']:.2f}")
    print(f"\nHeld-out reward: {summary['before']:.2f} before, {summary['after']:.2f} after, in {seconds:.0f} s.")
    steps = [line["data"] for line in read_json_lines(out / "metrics.jsonl") if "critic/score/max" in line["data"]]
    if steps and steps[0]["critic/score/max"] == 0:
        print("No rollout earned a reward at first. GRPO has nothing to learn from then; OraRL has the annotation.")
