"""The asynchronous trainer on shared GPUs, whose rollouts come from older weights, over three steps and a resume."""

import pytest
import torch

from tests.e2e.launching import CUSTOM_REWARD, KEEP_BARE, TINY_RUN, run_verl, write_inputs
from tests.e2e.reference import RATE, log_probs, planned_advantages, real, trained_advantages
from tests.plain_objective import gradient_of
from tests.tiny_model import make_model
from tests.verl_data import row
from tests.whole_batch import assert_same_gradient

TRUTHS = "abcdefghijklmnop"
ROWS = [row("mine", f"Say {truth}.", truth, index=0, split="train", oracle=f"={truth}") for truth in TRUTHS]
N = 4
COMMAND = (
    "+orarl=cpu",
    *TINY_RUN,
    "algorithm.adv_estimator=orarl",
    CUSTOM_REWARD,
    KEEP_BARE,
    "trainer.v1.trainer_mode=colocate_async",
    "trainer.v1.colocate_async.num_warmup_batches=1",
    "algorithm.rollout_correction.rollout_is=token",
    "algorithm.rollout_correction.rollout_is_threshold=2",
    "data.train_batch_size=2",
    f"actor_rollout_ref.rollout.n={N}",
    "actor_rollout_ref.rollout.max_num_seqs=5",  # so that some groups are still under way when a step begins
    "trainer.total_training_steps=3",
    "trainer.save_freq=2",
    "trainer.default_local_dir=checkpoints",
)


def launch(folder, *overrides):
    write_inputs(folder, ROWS)
    run = run_verl(folder, *COMMAND, *overrides)
    assert run.status == 0, run.log[-8000:]
    return run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("async"))


def assert_step(model, run, step, call):
    """Return how far the sampler's log-probs of the step's rollouts were from the model's, and update the model."""
    rows = real(run.calls("train")[call])
    expected = planned_advantages(run.rollouts(step), dict.fromkeys(TRUTHS, 1))
    assert trained_advantages(rows) == pytest.approx(expected, abs=1e-5)
    terms, staleness = [], 0
    for each in rows:
        own, weights = log_probs(model, each), 1  # An oracle is never stale, so it has no weight.
        if each["session"] < N:
            gap = own.detach() - torch.tensor(each["rollout_log_probs"])
            weights, staleness = gap.exp().clamp(max=2), max(staleness, gap.abs().max())
        terms.append(-each["advantages"][0] * weights * own)
    gradient = gradient_of(torch.cat(terms).mean(), model)
    assert_same_gradient(run.gradients()[call], gradient)
    weights = torch.nn.utils.parameters_to_vector(model.parameters())
    torch.nn.utils.vector_to_parameters(weights - RATE * gradient, model.parameters())
    return staleness


def test_stale_rollouts_are_weighted_and_their_oracles_are_not(run):
    model = make_model().double()
    staleness = [assert_step(model, run, step, step - 1) for step in (1, 2, 3)]
    assert staleness[0] < 1e-4 < 0.01 < max(staleness)


@pytest.mark.slow
def test_a_resumed_run_trains_the_groups_that_were_under_way_with_their_oracles(run, tmp_path):
    saved = f"trainer.resume_from_path='{run.folder / 'checkpoints/global_step_2'}'"
    resumed, model = launch(tmp_path, "trainer.resume_mode=resume_path", saved), make_model().double()
    for step in (1, 2):
        assert_step(model, run, step, step - 1)
    assert_step(model, resumed, 3, 0)
    trained = {prompt for step in (1, 2) for prompt, _ in run.rollouts(step)}
    waiting = {f"Say {truth}." for truth in TRUTHS[:6]} - trained
    assert waiting & {prompt for prompt, _ in resumed.rollouts(3)}
