"""scripts/verl_examples.py, on scripts in the style of verl's own."""

import subprocess
import sys

from tests.conftest import ROOT

COMMAND = """set -xeuo pipefail
touch "{marker}"
MODEL=${{MODEL_PATH:?}}
python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo actor_rollout_ref.model.path="$MODEL" \\
    actor_rollout_ref.rollout.name=vllm actor_rollout_ref.actor.use_dynamic_bsz=True {more} "$@" 2>&1 | tee log
"""
OPTIONS = {
    "dapo": "algorithm.filter_groups.enable=True",
    "replay": "actor_rollout_ref.rollout.enable_rollout_routing_replay=True",
    "separate": "trainer.v1.trainer_mode=separate_async",
}


def test_it_names_each_refused_command_with_its_reason_and_runs_none_of_their_programs(tmp_path):
    (tmp_path / "examples").mkdir()
    for name, more in OPTIONS.items():
        (tmp_path / f"examples/{name}.sh").write_text(COMMAND.format(marker=tmp_path / "ran", more=more))
    run = subprocess.run([sys.executable, ROOT / "scripts/verl_examples.py", tmp_path], capture_output=True, text=True)
    assert run.stdout.endswith("Of 3 scripts: 1 accepted, 2 refused.\n"), run.stdout + run.stderr
    assert "examples/replay.sh: refused\n    - actor_rollout_ref.rollout.enable_rollout_routing_replay" in run.stdout
    assert "examples/separate.sh: refused\n    - trainer.v1.trainer_mode=separate_async" in run.stdout
    assert (run.returncode, (tmp_path / "ran").exists()) == (1, False)
