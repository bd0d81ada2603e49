"""`+orarl=fast` on two ranks against stock GRPO on one: the same gradients, and every metric that stock has."""

import pytest

from tests.e2e.launching import CUSTOM_REWARD, LEGACY, V1, train_tiny_model
from tests.verl_data import row
from tests.whole_batch import assert_same_gradient

pytestmark = pytest.mark.slow

ROWS = [row("mine", f"Say {truth}.", truth, index=0, split="train") for truth in ("a", "bb", "c" * 60)]
RECIPE = (
    "algorithm.adv_estimator=grpo",
    CUSTOM_REWARD,
    "actor_rollout_ref.rollout.n=4",
    "actor_rollout_ref.rollout.top_k=40",
    "actor_rollout_ref.actor.use_kl_loss=true",
    "actor_rollout_ref.actor.kl_loss_coef=0.1",
    "actor_rollout_ref.actor.entropy_coeff=0.01",
    "actor_rollout_ref.actor.optim.lr=0.05",
    "actor_rollout_ref.model.enable_gradient_checkpointing=true",
    "algorithm.rollout_correction.rollout_is=token",
)


@pytest.mark.parametrize("trainer", [V1, LEGACY])
def test_it_is_stock_grpo(tmp_path_factory, trainer):
    stock = train_tiny_model(tmp_path_factory.mktemp("stock"), ROWS, *RECIPE, trainer)
    options = trainer, "trainer.n_gpus_per_node=2"
    fast = train_tiny_model(tmp_path_factory.mktemp("fast"), ROWS, *RECIPE, *options, presets=["fast"])
    for step in (1, 2):
        assert (len(stock.calls("infer", step)), len(fast.calls("infer", step))) == (2, 1)
        assert_same_gradient(*fast.gradients(step), *stock.gradients(step))
        theirs, ours = stock.metrics(step), fast.metrics(step)
        assert theirs.keys() - ours.keys() == set()
        alike = (
            "actor/entropy",
            "actor/pg_loss",
            "actor/kl_loss",
            "rollout_corr/",
            "training/rollout_",
            "critic/score",
        )
        expected = {name: value for name, value in theirs.items() if name.startswith(alike)}
        assert {name: ours[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)
