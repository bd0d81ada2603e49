"""The presets that replace the method's advantages, through the real trainers."""

from statistics import fmean, stdev

import pytest
import torch

from tests.e2e.launching import CUSTOM_REWARD, KEEP_BARE, LEGACY, V1, train_tiny_model
from tests.e2e.reference import RATE, log_probs, trained_advantages
from tests.plain_objective import gradient_of
from tests.tiny_model import make_model, make_tokenizer, response_log_probs
from tests.verl_data import row
from tests.whole_batch import assert_same_gradient

pytestmark = pytest.mark.slow


def sample(truth, oracle):
    return row("mine", f"Say {truth}.", truth, index=0, split="train", oracle=oracle)


def test_naive_is_grpo_with_one_more_row(tmp_path):
    overrides = "actor_rollout_ref.rollout.n=2", "actor_rollout_ref.actor.loss_agg_mode=seq-mean-token-sum"
    run = train_tiny_model(tmp_path, [sample("a", "=a")], CUSTOM_REWARD, KEEP_BARE, *overrides, presets=["naive"])
    scores = {key: rollout["score"] for key, rollout in run.rollouts(1).items()} | {("Say a.", 2): 1}
    expected = {key: (score - fmean(scores.values())) / stdev(scores.values()) for key, score in scores.items()}
    [trained] = run.calls("train", 1)
    assert trained_advantages(trained) == pytest.approx(expected, abs=1e-4)
    model = make_model()
    (-sum(log_probs(model, row).sum() * row["advantages"][0] for row in trained) / 3).backward()
    assert_same_gradient(run.gradients(1)[0], torch.cat([weight.grad.flatten() for weight in model.parameters()]))


@pytest.mark.parametrize("trainer", [V1, LEGACY])
def test_sft_takes_the_likelihood_of_the_oracles_and_outlives_a_step_without_any(tmp_path, trainer):
    rows = [sample("a", "=a"), sample("bb", "=bb"), sample("c", "wrong"), sample("d", "wrong")]
    overrides = trainer, "data.train_batch_size=2", "actor_rollout_ref.rollout.n=8", "trainer.save_freq=2"
    run = train_tiny_model(
        tmp_path, rows, CUSTOM_REWARD, *overrides, "trainer.default_local_dir=saved", presets=["sft"]
    )
    model, encode = make_model(), make_tokenizer().encode
    rows = [(encode(f"<turn>Say {truth}.<end><turn>"), encode(f"={truth}<end>")) for truth in ("a", "bb")]
    loss = -torch.cat([response_log_probs(model, *each) for each in rows]).mean()
    assert_same_gradient(*run.gradients(), gradient_of(loss, model))
    assert (run.metrics(1)["imitation/nll"], run.metrics(1)["actor/lr"]) == pytest.approx((loss.item(), RATE))
    assert {line["response"] for line in run.read("scored.jsonl")} <= {"=a", "=bb", "wrong"}  # Nothing was sampled.
    assert "step 2 has no usable oracle, so it makes no update" in run.log
    assert run.metrics(2)["orarl/oracles_rejected"] == 2
    assert (tmp_path / "saved/latest_checkpointed_iteration.txt").read_text() == "2"
