"""One launch with everything different: verl's own data and reward functions, two ranks, all rows, KL, corrections."""

import pytest
import torch

from tests.architectures import flat_gradient
from tests.e2e.launching import KEEP_BARE, LEGACY, V1, train_tiny_model
from tests.e2e.reference import (
    assert_scored_by,
    log_probs,
    model_after_update,
    planned_advantages,
    real,
    trained_advantages,
)
from tests.tiny_model import make_model, make_tokenizer
from tests.verl_data import STOCK_ROWS, row
from tests.whole_batch import assert_same_gradient

pytestmark = pytest.mark.slow

N = 2
ROWS = [*STOCK_ROWS, (row("math", "Minus one?", "-1", index=4), "Answer: -1")]


@pytest.fixture(scope="module", params=[V1, LEGACY])
def run(tmp_path_factory, request):
    return train_tiny_model(
        tmp_path_factory.mktemp("options"),
        [sample for sample, _ in ROWS],
        request.param,
        KEEP_BARE,
        f"actor_rollout_ref.rollout.n={N}",
        "trainer.n_gpus_per_node=2",  # 5 prompts of 3 rows need padding
        "actor_rollout_ref.actor.use_dynamic_bsz=true",
        "actor_rollout_ref.actor.ppo_max_token_len_per_gpu=256",
        "actor_rollout_ref.actor.use_kl_loss=true",  # its gradient is 0 at the first step
        "algorithm.rollout_correction.rollout_is=token",
        "actor_rollout_ref.rollout.top_k=20",  # makes the sampler differ from the actor
        "++algorithm.orarl.oracle_boost=1",
        presets=["no_pruning"],
    )


def test_the_reward_functions_of_verl_accept_every_oracle_with_no_setting(run):
    [trained] = run.calls("train", 1)
    oracles = [row["responses"] for row in real(trained) if row["session"] == N]
    assert sorted(make_tokenizer().batch_decode(oracles)) == sorted(f"{text}<end>" for _, text in ROWS)
    assert run.metrics(1)["orarl/oracle_score_min"] == 1


def test_all_rows_train_with_each_reward_function_in_its_own_range(run):
    rollouts = run.rollouts(1)
    assert {row["score"] for row in rollouts.values()} == {-1, 0}  # DAPO's failure, and the others'
    failed = {key: {**row, "score": 0} for key, row in rollouts.items()}
    scores = {sample["reward_model"]["ground_truth"]: 1 for sample, _ in ROWS}
    expected = planned_advantages(failed, scores, prune=False, oracle_boost=1)
    assert len(expected) == len(ROWS) * (N + 1)
    assert trained_advantages(run.calls("train", 1)[0]) == pytest.approx(expected, abs=1e-5)
    assert run.metrics(1)["orarl/reward_out_of_range_fraction"] == 0
    assert run.metrics(1)["critic/score/mean"] == pytest.approx(-2 / 5)


def test_two_ranks_take_the_gradient_of_one_with_only_rollouts_corrected_and_the_reference_stays(run):
    [first], [second] = run.calls("train", 1), run.calls("train", 2)
    assert len(first) == len(real(first)) + 3  # three groups on one rank, and two on the other
    for trained in real(first):
        ratios = (log_probs(make_model(), trained) - torch.tensor(trained["rollout_log_probs"])).exp()
        trained["rollout_is_weights"] = 1.0 if trained["session"] == N else ratios.clamp(max=2).tolist()
    assert_same_gradient(*run.gradients(1), flat_gradient(model_after_update(first)))
    assert_scored_by(make_model(), real(second), "ref_log_prob")
