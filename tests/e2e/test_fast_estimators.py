"""`+orarl=fast` under verl's other estimators without a critic, against stock verl and a plain reference."""

import pytest
import torch

from tests.e2e.launching import LEGACY, V1
from tests.e2e.scripting import FIRST_DIGIT, assert_step, train_on_queues
from tests.tiny_model import make_model
from tests.verl_data import row
from tests.whole_batch import assert_same_gradient

QUEUES = {"First.": ["2 a", "7 bb", "0 cccc"], "Second.": ["9 dd", "9 e", "3 fff"]}
ROWS = [row("mine", prompt, "9", index=0) for prompt in QUEUES]
COMMAND = FIRST_DIGIT, "actor_rollout_ref.rollout.n=3"


def test_rloo_takes_the_mean_of_the_other_rollouts_as_each_one_s_baseline(tmp_path):
    run = train_on_queues(tmp_path, ROWS, QUEUES, *COMMAND, "algorithm.adv_estimator=rloo", presets=["fast"])
    expected = {
        (prompt, text): (int(text[0]) - sum(int(other[0]) for other in texts if other != text) / 2) / 9
        for prompt, texts in QUEUES.items()
        for text in texts
    }
    assert_step(run, make_model().double(), expected)
    assert "skip_old_pass is on; response_logits is on; shared_prompt is on" in run.log
    [group] = run.read("metrics.groups.jsonl")
    logged = {(group["prompt"], each["response"]): each["trained_with"] for each in group["rows"]}
    assert logged == pytest.approx({key: value for key, value in expected.items() if key[0] == "First."})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "setup"),
    [
        ("reinforce_plus_plus", [V1, "algorithm.gamma=0.9"]),  # Its advantages differ from token to token.
        ("remax", [LEGACY, "actor_rollout_ref.rollout.n=2"]),
        ("optimal_token_baseline", [LEGACY, "actor_rollout_ref.actor.calculate_sum_pi_squared=true"]),
    ],
)
def test_the_gradient_is_stock_s(tmp_path_factory, estimator, setup):
    command = *COMMAND, f"algorithm.adv_estimator={estimator}", *setup
    stock, fast = (
        train_on_queues(tmp_path_factory.mktemp("run"), ROWS, QUEUES, *command, presets=presets)
        for presets in ([], ["fast"])
    )
    assert "shared_prompt is on" in fast.log
    assert torch.linalg.norm(*stock.gradients(1)) > 0.01
    assert_same_gradient(*fast.gradients(1), *stock.gradients(1))
    assert stock.metrics(1).keys() <= fast.metrics(1).keys()
