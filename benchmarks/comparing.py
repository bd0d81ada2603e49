"""Runs `orarl compare` for the learning benchmarks, on a private Ray and at sizes that suit tiny models."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from orarl.integrations.launch.local_run import local_ray_environment

_PRELOADING = Path(__file__).resolve().parent / "preloading"
_VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64",  # Every length of a batch would add to these two caches.
    "LRU_CACHE_CAPACITY": "16",
    "MALLOC_ARENA_MAX": "1",  # Each thread of the sampler would keep its own freed memory.
    "RAY_task_events_report_interval_ms": "0",  # Only Ray's dashboard reads these events and metrics.
    "RAY_enable_metrics_collection": "0",
}
_RECIPE = (
    "data.max_prompt_length=320",
    "actor_rollout_ref.rollout.n=8",
    "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=256",
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=256",
    "actor_rollout_ref.actor.ppo_mini_batch_size=${data.train_batch_size}",
    "actor_rollout_ref.rollout.max_num_seqs=64",
    "trainer.total_epochs=1000",
    "++actor_rollout_ref.actor.optim.override_optimizer_config={fused:true}",
    "trainer.logger=[file]",
    "++ray_kwargs.ray_init.object_store_memory=400000000",
    "++ray_kwargs.ray_init.include_dashboard=false",
)


def run_comparison(
    flags: Sequence[str],
    presets: str,
    settings: Mapping[str, object],
    core: int | None = None,
    in_bfloat16: bool = False,
) -> None:
    """With a `core`, all of the run's processes stay on that one, so that its seconds are those of one core."""
    command = [str(Path(sys.executable).with_name("orarl")), "compare", *flags, f"+orarl={presets}"]
    command += [*_RECIPE, *(f"{key}={value}" for key, value in settings.items())]
    if sys.platform == "linux":
        command = [sys.executable, str(_PRELOADING / "fork_server.py"), *command]
    if core is not None:
        command = ["taskset", "--cpu-list", str(core), *command]
    precision = {"ORARL_CPU_BFLOAT16": str(int(in_bfloat16))}
    with local_ray_environment() as environment:
        paths = os.pathsep.join(
            filter(None, [str(_PRELOADING), str(_PRELOADING.parent), environment.get("PYTHONPATH")])
        )
        subprocess.run(command, env=environment | _VARIABLES | precision | {"PYTHONPATH": paths}, check=True)
