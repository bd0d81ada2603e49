"""Launches the real verl command on the tiny model, and reads back what it did."""

import os
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pandas
import torch

from orarl.integrations.launch.local_run import local_ray_environment, read_json_lines
from tests.e2e.reference import RATE, TEMPERATURE
from tests.tiny_model import make_tokenizer, save_tiny_model

PROBES = Path(__file__).parent / "probes"
CUSTOM_REWARD = f"reward.custom_reward_function.path='{PROBES / 'reward.py'}'"
# That reward function pays for the tiny model's rambling, which the watch would therefore take for reasoning.
KEEP_BARE = "++algorithm.orarl.oracle.bare=always"
V1, LEGACY = "trainer.use_v1=true", "trainer.use_v1=false"

TINY_RUN = (
    "actor_rollout_ref.model.path=model",
    "actor_rollout_ref.model.external_lib=spy",
    "data.train_files=train.parquet",
    "data.val_files=val.parquet",
    "data.max_prompt_length=128",
    "data.max_response_length=40",
    "data.shuffle=false",
    f"actor_rollout_ref.rollout.temperature={TEMPERATURE}",
    "actor_rollout_ref.actor.ppo_mini_batch_size=${data.train_batch_size}",
    # Plain gradient descent, so that a wrong scale shows in the next step's weights.
    "actor_rollout_ref.actor.optim.optimizer=SGD",
    f"actor_rollout_ref.actor.optim.lr={RATE}",
    "actor_rollout_ref.actor.optim.weight_decay=0",
    "actor_rollout_ref.actor.optim.clip_grad=1000",
    "trainer.total_training_steps=2",
    "trainer.val_before_train=false",
    "trainer.rollout_data_dir=rollouts",
    "trainer.logger=[file]",
)


@dataclass(frozen=True)
class Run:
    folder: Path
    status: int
    log: str

    def read(self, name):
        return read_json_lines(self.folder / name)

    def metrics(self, step):
        return next(line["data"] for line in self.read("metrics.jsonl") if line["step"] == step)

    def rollouts(self, step):
        """verl's own dump of the step, by (prompt, session). RayPPOTrainer's names no session, but is in order."""
        rows, seen = {}, Counter()
        for row in self.read(f"rollouts/{step}.jsonl"):
            rows[row["input"], int(row["uid"].split("_")[1]) if "uid" in row else seen[row["input"]]] = row
            seen[row["input"]] += 1
        return rows

    def calls(self, kind, step=None):
        """The rows of each `infer` or `train` call to the engine, on all ranks together. None takes every step."""
        ranks = [read_json_lines(path) for path in sorted(self.folder.glob(f"{kind}-*.jsonl"))]
        calls = [[row for share in shares for row in share] for shares in zip(*ranks, strict=True)]
        calls, tokenizer = [rows for rows in calls if step in (None, rows[0]["step"])], make_tokenizer()
        for rows in calls:
            unclaimed = self.rollouts(step) if rows[0]["session"] is None else {}
            for row in rows:
                prompt, response = tokenizer.batch_decode([row["prompts"], row["responses"]], skip_special_tokens=True)
                row["key"] = prompt, row["session"]
                if row["session"] is None:  # found by its text
                    row["key"] = next(
                        k for k, r in unclaimed.items() if (r["input"], r["output"]) == (prompt, response)
                    )
                    del unclaimed[row["key"]]
        return calls

    def gradients(self, step=None):
        """Each update's gradient, as one vector."""
        return [torch.tensor(line["gradient"]) for line in self.read("gradients.jsonl") if step in (None, line["step"])]


def probe_variables(folder):
    paths = filter(None, [str(PROBES), os.environ.get("PYTHONPATH")])  # so that a launch imports the same orarl
    return {
        "PYTHONPATH": os.pathsep.join(paths),
        "PROBE_DIR": str(folder),
        "RAY_DEDUP_LOGS": "0",
        "VERL_FILE_LOGGER_PATH": str(folder / "metrics.jsonl"),
        "HF_DATASETS_CACHE": str(folder),
    }


def run_verl(
    folder, *arguments, python=sys.executable, program=("-m", "verl.trainer.main_ppo"), seconds=1500, **variables
):
    with local_ray_environment() as environment, (folder / "verl.log").open("w") as log:
        environment |= probe_variables(folder) | variables
        command = [python, *program, *arguments]
        process = subprocess.run(command, cwd=folder, env=environment, stdout=log, stderr=log, timeout=seconds)
    return Run(folder, process.returncode, (folder / "verl.log").read_text(errors="replace"))


def write_inputs(folder, rows, validation_rows=None):
    save_tiny_model(folder / "model")
    pandas.DataFrame(rows).to_parquet(folder / "train.parquet")
    pandas.DataFrame(validation_rows or rows).to_parquet(folder / "val.parquet")


def train_tiny_model(folder, rows, *overrides, presets=(), validation_rows=None, **options):
    """Two steps, each on all of `rows`."""
    write_inputs(folder, rows, validation_rows)
    preset = f"+orarl=[{','.join(['cpu', *presets])}]"
    run = run_verl(folder, preset, *TINY_RUN, f"data.train_batch_size={len(rows)}", *overrides, **options)
    assert run.status == 0, run.log[-8000:]
    return run
