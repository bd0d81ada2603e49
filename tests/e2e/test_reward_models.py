"""A reward model scores the oracles as it scores the rollouts, on a scale of its own."""

import pytest
import torch
from transformers import LlamaForSequenceClassification

from tests.e2e.launching import LEGACY, PROBES, V1
from tests.e2e.scripting import SWITCH, assert_step, plan_of, train_on_queues
from tests.tiny_model import make_model, make_tokenizer, save_tiny_model
from tests.verl_data import row

ROLLOUTS = ["a", "bb c", "ddd", "e f g", "hh"]
ORACLES = {"First.": "right", "Second.": "also right", "Third.": "true", "Fourth.": "so it is"}
MODEL = "reward.reward_model"
COMMAND = (
    SWITCH,
    f"actor_rollout_ref.rollout.n={len(ROLLOUTS)}",
    f"{MODEL}.enable=true",
    f"{MODEL}.model_path=judge",
    f"{MODEL}.rollout.name=sglang",
)
OWN_GPUS = f"{MODEL}.enable_resource_pool=true", f"{MODEL}.nnodes=1"
OWN_FUNCTION = f"reward.custom_reward_function.path='{PROBES / 'asking.py'}'"


def make_judge():
    """Its scores lie far outside [0, 1], and depend on the text before the last token too."""
    config = make_model().config
    config.num_labels, config.architectures = 1, None
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(2)
        judge = LlamaForSequenceClassification(config).eval().requires_grad_(False)
    judge.score.weight *= -40
    return judge


def score(prompt, response):
    tokens = make_tokenizer().encode(f"<turn>{prompt}<end><turn>{response}<end>")
    return make_judge()(torch.tensor([tokens])).logits.item()


@pytest.mark.parametrize(
    "setup",
    [
        pytest.param([V1], id="v1"),
        pytest.param([LEGACY], id="legacy", marks=pytest.mark.slow),
        pytest.param([V1, *OWN_GPUS, OWN_FUNCTION], id="v1, apart", marks=pytest.mark.slow),
    ],
)
def test_each_group_is_planned_on_the_span_of_its_own_scores(tmp_path, setup):
    save_tiny_model(tmp_path / "judge", make_judge())
    rows = [row("no such data set", prompt, "?", oracle=oracle, question=prompt) for prompt, oracle in ORACLES.items()]
    run = train_on_queues(tmp_path, rows, dict.fromkeys(ORACLES, ROLLOUTS), *COMMAND, *setup)

    expected, of_oracles = {}, []
    for prompt, oracle in ORACLES.items():
        scores = {text: score(prompt, text) for text in (*ROLLOUTS, oracle)}
        lowest, highest = min(scores.values()), max(scores.values())
        rewards = {text: (value - lowest) / (highest - lowest) for text, value in scores.items()}
        expected |= plan_of(prompt, ROLLOUTS, oracle if rewards[oracle] >= 0.9 else None, rewards.get)  # or beaten
        of_oracles.append(scores[oracle])
    assert_step(run, make_model().double(), expected)
    assert run.metrics(1)["orarl/oracle_score_min"] == pytest.approx(min(of_oracles), abs=1e-3)
    assert min(of_oracles) < 0  # A reward function's oracle would be rejected for that.
    assert "outside reward_range" not in run.log


@pytest.mark.slow
@pytest.mark.parametrize("trainer", [V1, LEGACY])
def test_the_first_stage_measures_with_a_reward_model_on_the_training_gpus(tmp_path, trainer):
    save_tiny_model(tmp_path / "judge", make_judge())
    prompts = [f"Question {number}" for number in range(32)]
    worse, better = sorted(["a", "bb c"], key=lambda text: score(prompts[0], text))
    rows = [row("judged", prompt, "?", oracle=better, question=prompt) for prompt in prompts]
    queues, settings = {prompt: [worse] for prompt in prompts}, (*COMMAND, trainer, "data.train_batch_size=2")
    metrics = train_on_queues(tmp_path, rows, queues, *settings, presets=["auto"]).metrics(1)
    scores = sorted(score(prompt, worse) for prompt in prompts)
    assert sum(scores[:16]) / 16 - 1e-3 < metrics["imitation/judged/score_before"] < sum(scores[16:]) / 16 + 1e-3
    assert metrics["imitation/judged/score_after"] == pytest.approx(metrics["imitation/judged/score_before"], abs=1e-3)
    assert (metrics["imitation/rows"], metrics["imitation/kept"]) == (2 * len(ROLLOUTS), 1)
