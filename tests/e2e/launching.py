"""Launches the real verl command on the tiny model, and reads back what it did."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pandas

from orarl.cli.launch import read_json_lines
from orarl.integrations.local_ray import local_ray_environment
from tests.tiny_model import save_tiny_model

PROBES = Path(__file__).parent / "probes"
CUSTOM_REWARD = f"reward.custom_reward_function.path='{PROBES / 'reward.py'}'"
TEMPERATURE, RATE = 0.7, 0.5

TINY_RUN = (
    "+orarl=cpu",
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
        """verl's own dump of the step, by (prompt uid, session)."""
        rows = self.read(f"rollouts/{step}.jsonl")
        return {(uid, int(session)): row for row in rows for uid, session, _ in [row["uid"].rsplit("_", 2)]}

    def calls(self, kind, step):
        """The rows of each `infer` or `train` call to the engine, on all ranks together."""
        ranks = [read_json_lines(path) for path in sorted(self.folder.glob(f"{kind}-*.jsonl"))]
        calls = [[row for share in shares for row in share] for shares in zip(*ranks, strict=True)]
        return [rows for rows in calls if rows[0]["step"] == step]


def run_verl(folder, *arguments, python=sys.executable, **variables):
    with local_ray_environment() as environment, (folder / "verl.log").open("w") as log:
        environment |= {"PYTHONPATH": str(PROBES), "PROBE_DIR": str(folder), "RAY_DEDUP_LOGS": "0", **variables}
        environment |= {"VERL_FILE_LOGGER_PATH": str(folder / "metrics.jsonl"), "HF_DATASETS_CACHE": str(folder)}
        command = [python, "-m", "verl.trainer.main_ppo", *arguments]
        process = subprocess.run(command, cwd=folder, env=environment, stdout=log, stderr=log, timeout=1500)
    return Run(folder, process.returncode, (folder / "verl.log").read_text(errors="replace"))


def train_tiny_model(folder, rows, *overrides, validation_rows=None, **options):
    """Two steps, each on all of `rows`."""
    save_tiny_model(folder / "model")
    pandas.DataFrame(rows).to_parquet(folder / "train.parquet")
    pandas.DataFrame(validation_rows or rows).to_parquet(folder / "val.parquet")
    run = run_verl(folder, *TINY_RUN, f"data.train_batch_size={len(rows)}", *overrides, **options)
    assert run.status == 0, run.log[-8000:]
    return run
