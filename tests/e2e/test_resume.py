"""Four unbroken steps, against a run whose workers are killed in its third and which is started again."""

import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.e2e.launching import CUSTOM_REWARD, KEEP_BARE, LEGACY, TINY_RUN, V1, run_verl, write_inputs
from tests.e2e.reference import assert_scored_by, real
from tests.tiny_model import make_model
from tests.verl_data import row

pytestmark = pytest.mark.slow

RECIPE = (
    "+orarl=cpu",
    *TINY_RUN,
    "algorithm.adv_estimator=orarl",
    CUSTOM_REWARD,
    KEEP_BARE,
    "data.train_batch_size=2",
    "data.shuffle=true",
    "data.seed=1",
    "actor_rollout_ref.rollout.n=4",
    # An optimiser and a schedule that have state to restore.
    "actor_rollout_ref.actor.optim.optimizer=AdamW",
    "actor_rollout_ref.actor.optim.lr=0.01",
    "actor_rollout_ref.actor.optim.lr_scheduler_type=cosine",
    # A place in the demonstrations to find again, and a warm-up not to repeat.
    "++algorithm.orarl.offline={path:demonstrations.csv,weight:0.5,batch_size:3,warmup_steps:1}",
    "trainer.total_training_steps=4",
    "trainer.save_freq=2",
    "trainer.default_local_dir=checkpoints",
)
# The checkpoint falls within V1's first epoch, and at the end of RayPPOTrainer's.
SETUPS = {
    V1: ("abcdef", ["trainer.n_gpus_per_node=2"], ["agent loop worker", "TransferQueue controller", "training worker"]),
    LEGACY: ("abcd", [], ["training worker"]),
}


@pytest.fixture(scope="module", params=SETUPS)
def runs(tmp_path_factory, request):
    """The unbroken run, the killed ones by their victim, and the one that resumed."""
    truths, overrides, victims = SETUPS[request.param]
    command = (*RECIPE, request.param, *overrides)
    whole, broken = tmp_path_factory.mktemp("whole"), tmp_path_factory.mktemp("broken")
    for folder in (whole, broken):
        write_inputs(folder, [row("mine", f"Say {t}.", t, index=0, split="train", oracle=f"={t}") for t in truths])
        (folder / "demonstrations.csv").write_text("prompt,response\n" + "".join(f"Say {t}.,={t}\n" for t in "tuvwxyz"))
    unbroken = run_verl(whole, *command)
    assert unbroken.status == 0, unbroken.log[-8000:]
    crash = "actor_rollout_ref.model.external_lib=crash"
    killed = {victim: run_verl(broken, *command, crash, PROBE_CRASH=victim) for victim in victims}
    for record in broken.glob("*.jsonl"):
        if not record.name.startswith("metrics"):
            record.unlink()
    resumed = run_verl(broken, *command)
    assert resumed.status == 0, resumed.log[-8000:]
    return unbroken, killed, resumed


def merge(run, step):
    """The checkpoint as verl's own tool exports it, with the plugin turned off."""
    source, target = run.folder / f"checkpoints/global_step_{step}/actor", run.folder / f"merged-{step}"
    options = "--backend", "fsdp", "--local_dir", source, "--target_dir", target
    command = ["env", "VERL_USE_EXTERNAL_PLUGINS=none", sys.executable, "-m", "verl.model_merger", "merge", *options]
    subprocess.run(command, check=True)
    return target


def test_a_worker_s_death_ends_the_run_with_an_error(runs):
    for victim, run in runs[1].items():
        assert run.status != 0
        assert ("ActorDiedError" if victim == "training worker" else f"verl's {victim} has died") in run.log


def test_the_resumed_run_takes_the_same_last_steps(runs):
    unbroken, _, resumed = runs
    assert [line["step"] for line in resumed.read("metrics.jsonl")] == [1, 2, 3, 4]
    for step in (3, 4):
        outputs = [{key: row["output"] for key, row in run.rollouts(step).items()} for run in (unbroken, resumed)]
        assert outputs[0] == outputs[1]
        torch.testing.assert_close(resumed.gradients(step), unbroken.gradients(step), rtol=1e-5, atol=1e-7)
        assert resumed.metrics(step)["actor/lr"] == unbroken.metrics(step)["actor/lr"]
        assert resumed.metrics(step)["offline/position"] == 3 * (1 + step)
    assert resumed.gradients(0) == []


def test_both_end_with_the_same_weights(runs):
    files = [sorted(run.folder.glob("checkpoints/global_step_4/actor/model_*.pt")) for run in (runs[0], runs[2])]
    assert files[0]
    for shards in zip(*files, strict=True):
        unbroken, resumed = ({k: v.to_local() for k, v in torch.load(s, weights_only=False).items()} for s in shards)
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=1e-6)


def test_verl_merges_the_checkpoint_and_transformers_loads_it(runs):
    folder = merge(runs[0], 2)
    assert AutoTokenizer.from_pretrained(folder).eos_token == "<end>"
    rows = [row for row in real(runs[0].calls("train", 3)[0]) if row["session"] != 4]
    # The tool rounds the weights to bfloat16.
    assert_scored_by(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), rows, "rollout_log_probs", 0.03)
    with pytest.raises(AssertionError):
        assert_scored_by(make_model(), rows, "rollout_log_probs", 0.1)
