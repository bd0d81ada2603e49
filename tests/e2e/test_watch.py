"""Both sides of the watch through verl, before the first stage, with a graded and with a pass-or-fail reward."""

import pytest

from tests.e2e.launching import LEGACY, PROBES, V1
from tests.e2e.test_imitation import imitated, launch, texts

# Each source's responses before and after the stage. Its oracle is the bare `9`, and a score is the first digit.
REASONS = {
    "succeeds": ["9 is a guess, but it is 9"] * 2,
    "never succeeds": ["0 so 2 * 4 = 8"] * 2,
    "graded": ["5 points: <answer>8</answer>"] * 2,
}
DOES_NOT = {
    "rambles": ["0 and so on and on", "9"],
    "rambles for some credit": ["4 and so on and on", "9"],
    "adds words afterwards": ["8. That is what I think", "9"],
}


@pytest.mark.parametrize("trainer", [V1, pytest.param(LEGACY, marks=pytest.mark.slow)])
def test_only_the_sources_on_which_the_model_reasons_lose_their_bare_answers(tmp_path, trainer):
    sources = {name: (responses, "") for name, responses in (REASONS | DOES_NOT).items()}
    run = launch(tmp_path, sources, trainer, "trainer.total_training_steps=1", "actor_rollout_ref.rollout.n=16")
    assert {(prompt.rpartition(" ")[0], oracle) for prompt, oracle in texts(imitated(run))} == {
        (n, "9") for n in DOES_NOT
    }
    assert run.log.count("is not imitated, because the model reasons") == 2 * len(REASONS)  # and at the end
    assert run.metrics(1)["imitation/kept"] == 1
    assert run.metrics(1)["orarl/oracles_bare"] == 2  # The first step has two prompts of the first source.


@pytest.mark.slow
def test_prose_that_may_be_reasoning_is_not_traded_for_a_guess(tmp_path):
    """The reward reads only the end. Every annotation is 9, so a model that always says 9 has learnt nothing."""
    last_digit = f"reward.custom_reward_function.path='{PROBES / 'tools.py'}'"
    run = launch(tmp_path, {"prose": (["We need to look at part 0", "9"], "")}, last_digit)
    assert (run.metrics(1)["imitation/prose/score_after"], run.metrics(1)["imitation/kept"]) == (1, 0)
    assert "because answering directly did not clearly beat the start and a guess on prose" in run.log
