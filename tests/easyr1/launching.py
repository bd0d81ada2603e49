"""Launches the real command on the CPU, under Ray, with the stand-ins of no_gpu, and reads back what it did."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from orarl.integrations.launch.local_run import local_ray_environment, read_json_lines
from orarl.toolkit.report.logs import find_runs
from tests.annotated import write_records
from tests.conftest import ROOT
from tests.tiny_model import save_tiny_model

TEMPERATURE, RATE = 0.7, 0.01
ACTOR = "worker.actor"
ON_THE_CPU = (
    *(
        f"worker.{role}.fsdp.{key}"
        for role in ("actor", "ref")
        for key in ("enable_rank0_init=false", "torch_dtype=fp32")
    ),
    *(f"worker.{role}.fsdp.mp_param_dtype=fp32" for role in ("actor", "ref")),
    *(f"{ACTOR}.{key}=false" for key in ("padding_free", "use_torch_compile", "offload.offload_params")),
    f"{ACTOR}.offload.offload_optimizer=false",
    "worker.ref.fsdp.enable_cpu_offload=false",
    "worker.rollout.tensor_parallel_size=1",
    "worker.rollout.val_override_config.n=1",
    "data.filter_overlong_prompts_workers=1",
    "trainer.n_gpus_per_node=1",
    "trainer.logger=[file]",
    "trainer.save_checkpoint_path=run",
    "trainer.val_generations_to_log=0",
    f"{ACTOR}.model.model_path=model",
    "data.train_files=train.jsonl",
    "data.val_files=train.jsonl",
)
PACKED = f"{ACTOR}.padding_free=true"  # as on a GPU
SPIED = (
    "data.shuffle=false",
    "data.max_response_length=40",
    f"worker.rollout.temperature={TEMPERATURE}",
    f"{ACTOR}.fsdp.use_orig_params=true",  # for the spy to read the gradients
    f"{ACTOR}.optim.lr={RATE}",
    f"{ACTOR}.optim.weight_decay=0",
    f"{ACTOR}.max_grad_norm=1000",
    "trainer.max_steps=1",
    "trainer.val_before_train=false",
)


@dataclass(frozen=True)
class Run:
    folder: Path
    status: int
    log: str

    @property
    def steps(self):
        return find_runs([self.folder / "run"])[0].steps

    def calls(self, name):
        """For each call of this method of EasyR1's actor, each rank's rows."""
        return list(zip(*map(read_json_lines, sorted(self.folder.glob(f"{name}-*.jsonl"))), strict=True))

    def updates(self):
        """Return the rows of each update of the run, without padding."""
        calls = self.calls("update_policy")
        return [[row for share in shares for row in share if not row["is_padding"]] for shares in calls]

    def gradients(self):
        return list(map(torch.tensor, read_json_lines(self.folder / "gradients.jsonl")))


def launch(folder, *arguments, module="orarl.easyr1"):
    with local_ray_environment() as environment, (folder / "log").open("w") as log:
        paths = [Path(__file__).with_name("no_gpu"), ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
        environment |= {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "PROBE_DIR": str(folder),
            "PROBE_UPDATES": "1" if SPIED[0] in arguments else "",
            "PROBE_PACKED": "1" if PACKED in arguments else "",
            "HF_DATASETS_CACHE": str(folder / "cache"),
            "RAY_OVERRIDE_RESOURCES": json.dumps({"CPU": 6, "GPU": 2}),
            "RAY_DEDUP_LOGS": "0",
            "RAY_TQDM": "0",
        }
        command = [sys.executable, "-m", module, *ON_THE_CPU, *arguments]
        process = subprocess.run(command, cwd=folder, env=environment, stdout=log, stderr=log, timeout=900)
    return Run(folder, process.returncode, (folder / "log").read_text(errors="replace"))


def train(folder, records, *arguments, script=None, status=0, **options):
    """Each step takes all of `records`. With a `script`, a prompt gets the responses of the first key that it holds."""
    if not (folder / "model").exists():
        save_tiny_model(folder / "model")
    write_records(folder / "train.jsonl", records)
    if script is not None:
        (folder / "script.json").write_text(json.dumps(script))
    sizes = f"data.rollout_batch_size={len(records)}", f"{ACTOR}.global_batch_size={len(records)}"
    run = launch(folder, *sizes, *arguments, **options)
    assert run.status == status, run.log[-6000:]
    return run
