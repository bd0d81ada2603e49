"""The CPU back end under verl's own estimators, where the plugin is installed but not selected."""

from statistics import fmean, stdev

import pytest

from tests.e2e.launching import CUSTOM_REWARD, LEGACY, V1, train_tiny_model
from tests.e2e.reference import assert_scored_by, log_probs, model_after_update, trained_advantages
from tests.release.metric_names import OF_THE_METHOD, OF_THE_OBJECTIVE
from tests.tiny_model import make_model
from tests.verl_data import row
from tests.whole_batch import assert_same_gradient

pytestmark = pytest.mark.slow

ROWS = [row("mine", f"Say {truth}.", truth, index=0, split="train", oracle=f"={truth}") for truth in ("a", "bb")]


GRPO = "algorithm.adv_estimator=grpo", "actor_rollout_ref.rollout.n=8", CUSTOM_REWARD


@pytest.fixture(scope="module", params=[V1, LEGACY])
def trainer(request):
    return request.param


@pytest.fixture(scope="module")
def run(tmp_path_factory, trainer):
    return train_tiny_model(tmp_path_factory.mktemp("grpo"), ROWS, trainer, *GRPO)


def test_grpo_is_stock(run):
    scores = {key: rollout["score"] for key, rollout in run.rollouts(1).items()}
    groups = {prompt: [scores[prompt, session] for session in range(8)] for prompt, _ in scores}
    expected = {key: (score - fmean(groups[key[0]])) / stdev(groups[key[0]]) for key, score in scores.items()}
    [first], [second] = run.calls("train", 1), run.calls("train", 2)
    assert trained_advantages(first) == pytest.approx(expected, abs=1e-4)
    assert_scored_by(model_after_update(first), second, "rollout_log_probs")
    assert len(run.read("scored.jsonl")) == 2 * 16
    assert [name for name in run.metrics(1) if name.startswith(OF_THE_METHOD + OF_THE_OBJECTIVE)] == []


def test_the_objective_with_all_weights_0_takes_stock_s_gradients(tmp_path, trainer, run):
    weights = [f"++algorithm.orarl.{term}.weight=0" for term in ("opd", "anchor", "offline")]
    ours = train_tiny_model(tmp_path, ROWS, trainer, *GRPO, *weights)
    for step in (1, 2):
        assert_same_gradient(*ours.gradients(step), *run.gradients(step))
        assert ours.metrics(step)["guards/approx_kl"] == pytest.approx(0, abs=1e-6)
        assert run.metrics(step).keys() <= ours.metrics(step).keys()


def test_ppo_trains_a_critic_and_a_lora_adapter(tmp_path):
    run = train_tiny_model(
        tmp_path,
        ROWS,
        "algorithm.adv_estimator=gae",
        "critic.ppo_mini_batch_size=2",
        "actor_rollout_ref.model.lora_rank=4",
        CUSTOM_REWARD,
    )
    assert run.metrics(2)["critic/grad_norm"] > 0
    for trained in run.calls("train", 2)[-1]:
        # verl rounds merged LoRA weights to bfloat16 on their way to the sampler.
        assert trained["rollout_log_probs"] == pytest.approx(trained["old_log_probs"], abs=0.03)
        assert trained["rollout_log_probs"] != pytest.approx(log_probs(make_model(), trained).tolist(), abs=0.1)
