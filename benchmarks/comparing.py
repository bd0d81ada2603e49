"""Runs `orarl compare` for the learning benchmarks, on a private Ray and at sizes that suit tiny models."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from orarl.integrations.launch.local_ray import local_ray_environment

_PRELOADING = Path(__file__).resolve().parent / "preloading"
_VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "VERL_USE_EXTERNAL_MODULES": "fewer_calls",
    "RAY_task_events_report_interval_ms": "0",  # Only Ray's dashboard reads these events and metrics.
    "RAY_enable_metrics_collection": "0",
}
_RECIPE = (
    "data.max_prompt_length=64",
    "actor_rollout_ref.rollout.n=8",
    "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=256",
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=256",
    "actor_rollout_ref.actor.ppo_mini_batch_size=${data.train_batch_size}",
    "trainer.total_epochs=1000",
    "trainer.use_v1=false",  # fewer processes to start
    "trainer.logger=[file]",
    "++ray_kwargs.ray_init.include_dashboard=false",
)


def run_comparison(flags: Sequence[str], presets: str, settings: Mapping[str, object]) -> None:
    command = [str(Path(sys.executable).with_name("orarl")), "compare", *flags, "--jobs", "2", f"+orarl={presets}"]
    command += [*_RECIPE, *(f"{key}={value}" for key, value in settings.items())]
    if sys.platform == "linux":
        command = [sys.executable, str(_PRELOADING / "fork_server.py"), *command]
    with local_ray_environment() as environment:
        paths = os.pathsep.join(filter(None, [str(_PRELOADING), environment.get("PYTHONPATH")]))
        subprocess.run(command, env=environment | _VARIABLES | {"PYTHONPATH": paths}, check=True)
