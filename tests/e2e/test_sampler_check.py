"""A run notices by itself that its sampler reads another prompt than its actor."""

import pytest

from tests.e2e.launching import CUSTOM_REWARD, KEEP_BARE, LEGACY, TINY_RUN, V1, run_verl, write_inputs
from tests.verl_data import row

ROWS = [
    row("mine", f"Say {'a' * size}.", "a", index=size, split="train", oracle="=a") for size in (1, 2, 3, 4, 5, 6, 7, 30)
]
TRAINERS = [V1, pytest.param(LEGACY, marks=pytest.mark.slow)]


def launch(folder, trainer, misreads, *overrides):
    write_inputs(folder, ROWS)
    settings = "algorithm.adv_estimator=orarl", CUSTOM_REWARD, KEEP_BARE, f"data.train_batch_size={len(ROWS)}"
    probes = "actor_rollout_ref.model.external_lib=[spy,misreading]", "actor_rollout_ref.rollout.n=4"
    return run_verl(folder, "+orarl=cpu", *TINY_RUN, *settings, *probes, trainer, *overrides, MISREADS=misreads)


@pytest.mark.parametrize("trainer", TRAINERS)
def test_other_log_probs_stop_it_before_its_first_update(tmp_path, trainer):
    run = launch(tmp_path, trainer, "tokens")
    assert run.status
    assert "The sampler disagrees with the actor on [mine, index 30" in run.log, run.log[-3000:]
    assert run.gradients() == []


@pytest.mark.parametrize("trainer", TRAINERS)
def test_another_length_stops_it_even_if_only_a_few_prompts_have_one(tmp_path, trainer):
    run = launch(tmp_path, trainer, "length", "trainer.total_training_steps=100", "trainer.total_epochs=100")
    assert run.status
    assert "The sampler made 39 tokens of a prompt that has 38 in the trainer" in run.log, run.log[-3000:]
