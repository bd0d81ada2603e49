"""Trains the learning tasks through `orarl compare` and verl's default trainer, with one CPU core for each run.

    python benchmarks/learning.py [--data FOLDER] [--seeds 0,1,2] [--cores 0,1] [--stretch F] TASK ...

On a task with a time limit, GRPO, SFT, SFT then GRPO and `auto` all get that time. On the others only `auto` runs, for
the task's steps. The rates come from tuning.py, and the rewards from the test prompts. Each run goes to
results/learning.json as soon as it ends, and is not made again. learning_report.py prints the tables.

To add seeds on a slower or quicker processor, give --stretch the factor on the time limits at which SFT makes as many
steps as in the stored runs. Finish all methods of a task and seed on one processor.
"""

import argparse
import functools
import os
import queue
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from comparing import run_comparison
from hardware import computes_bfloat16, describe_cpu
from learning_inputs import OUT, TASKS, write_inputs
from stored_results import LEARNING, TUNING, best_rate

from orarl.integrations.launch.local_run import quote, read_json_lines
from orarl.toolkit.report.logs import find_runs


def train(name: str, method: str, seed: int, data: Path | None, stretch: float, core: int) -> None:
    task, (folder, model) = TASKS[name], write_inputs(name, data)
    settings: dict[str, object] = {
        "actor_rollout_ref.model.path": quote(model),
        "data.train_files": quote(folder / "train.parquet"),
        "data.val_files": quote(folder / "validation.parquet"),
        "data.train_batch_size": task.prompts_per_step,
        "data.max_response_length": task.response_tokens,
        "reward.custom_reward_function.path": quote(Path(str(task.rewards.__file__)).resolve()),
        "trainer.validation_data_dir": "${trainer.default_local_dir}/validation",
        "++algorithm.orarl.speed.self_check": "false",
    }
    out = OUT / "verl" / name / f"{method}-{seed}"
    stages, tuned = [method, "sft"] if method == "sft_grpo" else [method], TUNING.read().get(name, {})
    rates = {stage: best_rate(name if stage in tuned else task.rates_of or name, stage) for stage in stages}
    flags = ["--out", str(out), "--methods", method, "--seeds", str(seed), "--test", str(folder / "test.parquet")]
    flags += ["--lrs", ",".join(f"{stage}={rate}" for stage, rate in rates.items())]
    if task.seconds:
        flags += ["--seconds", str(task.seconds * stretch)]
        settings["++algorithm.orarl.time.validations"] = 1 if task.grpo_of else 5 if method == "auto" else 2
    else:
        settings["trainer.total_training_steps"] = task.steps
    if not task.is_pretrained:  # Sharing a prompt of ten tokens costs more than it saves, and the gradient is the same.
        settings["++algorithm.orarl.speed.shared_prompt"] = "false"
    in_bfloat16 = task.is_pretrained and computes_bfloat16()
    run_comparison(flags, "cpu", settings, core=core, in_bfloat16=in_bfloat16)

    [run] = find_runs([out])
    last = read_json_lines(run.path.parent / f"checkpoints/validation/{max(run.steps)}.jsonl")
    result = {
        "rates": rates,
        "steps": max(run.steps),
        "seconds": [round(second, 1) for second in run.timeline],
        "rewards": [round(reward, 4) for reward in run.timeline.values()],
        "by_prompt": [round(line["score"], 3) for line in sorted(last, key=lambda line: line["input"])],
        "first_stage": {key: round(value, 3) for key, value in run.steps[1].items() if "imitation" in key},
        "processor": describe_cpu(),
        "precision": "bfloat16" if in_bfloat16 else "float32",
    }
    LEARNING.put([name, method, str(seed)], result)
    print(f"{name}, {method}, seed {seed}: {run.after:.3f} after {max(run.steps)} steps", flush=True)


def main() -> None:
    def numbers(text: str) -> list[int]:
        return list(map(int, text.split(",")))

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=TASKS, metavar="TASK")
    parser.add_argument("--data", type=Path, help="the folder of the public data")
    parser.add_argument("--seeds", type=numbers, default=[0, 1, 2])
    parser.add_argument("--cores", type=numbers, default=sorted(os.sched_getaffinity(0))[:2])
    parser.add_argument("--stretch", type=float, default=1.0, help="a factor on the time limits")
    options = parser.parse_args()
    free_cores: queue.Queue[int] = queue.Queue()
    for core in options.cores:
        free_cores.put(core)
    for name in options.tasks:
        write_inputs(name, options.data)

    def train_if_new(name: str, method: str, seed: int) -> None:
        if str(seed) not in LEARNING.read().get(name, {}).get(method, {}):
            try:
                train(name, method, seed, options.data, options.stretch, core := free_cores.get())
            finally:
                free_cores.put(core)

    runs = [(name, method, seed) for seed in options.seeds for name in options.tasks for method in TASKS[name].methods]
    with ThreadPoolExecutor(len(options.cores)) as pool:
        for future in [pool.submit(functools.partial(train_if_new, *run)) for run in runs]:
            future.result()


if __name__ == "__main__":
    main()
