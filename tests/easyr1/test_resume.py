"""A resumed run under EasyR1 equals an unbroken one, in the middle of an epoch and at its end."""

import shutil

import pytest
import torch

from tests import scripted
from tests.easyr1.launching import ACTOR
from tests.easyr1.test_scripted import OURS, SELECTED, run_script, texts

COMMAND = (
    SELECTED,
    "data.shuffle=true",
    "data.rollout_batch_size=2",  # An epoch has three steps.
    f"{ACTOR}.global_batch_size=1",
    f"{ACTOR}.micro_batch_size_per_device_for_update=6",
    f"{ACTOR}.micro_batch_size_per_device_for_experience=2",
    f"{ACTOR}.optim.lr_warmup_steps=4",
    f"{OURS}.oracle.bare=always",
    "algorithm.use_kl_loss=true",
    "trainer.max_steps=5",
    "trainer.save_freq=1",
)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run_script(tmp_path_factory.mktemp("unbroken"), *COMMAND)


@pytest.mark.parametrize("step", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_it_trains_on_the_same_rows_with_the_same_gradients(unbroken, tmp_path, step):
    shutil.copytree(unbroken.folder / f"run/global_step_{step}", tmp_path / f"run/global_step_{step}")
    (tmp_path / "run/checkpoint_tracker.json").write_text(f'{{"last_global_step": {step}}}')
    logs = [shutil.copy(log, tmp_path / "run") for log in unbroken.folder.glob("run/experiment_log*.jsonl")]
    resumed = run_script(tmp_path, *COMMAND)
    assert len(logs) == 2
    assert [resumed.steps[n] == unbroken.steps[n] for n in range(1, 6)] == [n <= step for n in range(1, 6)]

    def rows_of(updates):
        return [[(texts(row), row["advantage"]) for row in update] for update in updates]

    assert {prompt for update in unbroken.updates()[:6] for prompt, _ in map(texts, update)} == scripted.GROUPS.keys()
    assert rows_of(resumed.updates()) == rows_of(unbroken.updates()[2 * step :])
    torch.testing.assert_close(resumed.gradients(), unbroken.gradients()[2 * step :], rtol=1e-5, atol=1e-7)
