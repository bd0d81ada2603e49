"""The main job: one switch on a GRPO command written for GPUs, from the built wheel, outside the checkout."""

import subprocess
from pathlib import Path
from statistics import fmean

import pytest
import torch
from torch.distributions import Categorical

from tests.architectures import flat_gradient
from tests.e2e.installing import make_environment
from tests.e2e.launching import CUSTOM_REWARD, KEEP_BARE, LEGACY, TEMPERATURE, V1, train_tiny_model
from tests.e2e.probes.reward import grade
from tests.e2e.reference import assert_scored_by, log_probs, model_after_update, planned_advantages, trained_advantages
from tests.release.metric_names import OF_THE_METHOD, OF_THE_ROLLOUTS, released_names
from tests.tiny_model import END, make_model, make_tokenizer, response_logits
from tests.verl_config import PRESETS
from tests.verl_data import row
from tests.whole_batch import assert_same_gradient

N = 8
# By ground truth: what the row's extra_info.oracle holds, and the oracle that should train.
CASES = {
    "a": (None, "=a"),
    "bb": ("", "=bb"),
    "ccc": ("=ccc", "=ccc"),
    "bad": ("wrong answer", None),
    "long": ("x" * 40, None),
    "": (None, None),
    "poor": ("weak", None),  # Rollouts beat it.
}
ORACLES = {truth: text for truth, (_, text) in CASES.items() if text}


@pytest.fixture(scope="module")
def python(tmp_path_factory, wheel):
    return make_environment(tmp_path_factory.mktemp("environment"), wheel)


@pytest.fixture(scope="module", params=[V1, pytest.param(LEGACY, marks=pytest.mark.slow)])
def run(tmp_path_factory, python, request):
    rows = [
        row("mine", f"Say {truth}.", truth, index=index, split="train", oracle=oracle)
        for index, (truth, (oracle, _)) in enumerate(CASES.items())
    ]
    return train_tiny_model(
        tmp_path_factory.mktemp("switch"),
        rows,
        "algorithm.adv_estimator=orarl",
        request.param,
        '++algorithm.orarl.oracle.template="={answer}"',
        CUSTOM_REWARD,
        KEEP_BARE,
        f"actor_rollout_ref.rollout.n={N}",
        "actor_rollout_ref.rollout.name=vllm",
        "actor_rollout_ref.rollout.tensor_model_parallel_size=2",
        "actor_rollout_ref.model.use_remove_padding=True",
        "actor_rollout_ref.model.enable_gradient_checkpointing=True",
        "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=8",  # divides 7 · 8 rows, but not 7 · 4
        "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=56",
        "trainer.val_before_train=true",
        "trainer.test_freq=1",
        validation_rows=[row("mine", "Say v.", "v", index=0, split="val", oracle="=v")],
        python=python,
    )


def test_the_wheel_is_typed_and_has_the_command_and_the_presets(python):
    code = "import orarl; print(orarl.__file__)"
    package = Path(subprocess.check_output([python, "-c", code], cwd=python.parent, text=True).strip()).parent
    assert python.parents[1] in package.parents
    assert (package / "py.typed").exists()
    assert sorted(path.stem for path in package.glob("configs/orarl/*.yaml")) == PRESETS
    assert subprocess.check_output([python.parent / "orarl", "--version"], text=True).startswith("orarl ")


@pytest.mark.parametrize("step", [1, 2])
def test_only_the_planned_rows_reach_the_update_and_no_pass_comes_before_it(run, step):
    scores = {truth: grade(text, truth) for truth, text in ORACLES.items()}
    expected = planned_advantages(run.rollouts(step), scores)
    assert len(expected) == 4 * len(CASES)
    [trained] = run.calls("train", step)
    assert run.calls("infer", step) == []
    assert len(trained) == len(expected)
    assert trained_advantages(trained) == pytest.approx(expected, abs=1e-5)


def test_an_oracle_is_its_text_and_the_end_of_turn_after_its_own_prompt(run):
    tokenizer = make_tokenizer()
    [trained] = run.calls("train", 1)
    found = {tokenizer.decode(row["prompts"]): row["responses"] for row in trained if row["session"] == N}
    assert found == {f"<turn>Say {truth}.<end><turn>": [*tokenizer.encode(t), END] for truth, t in ORACLES.items()}


def test_the_loss_is_the_token_mean_of_the_planned_advantages_with_oracles_unclipped(run):
    """Without an old pass every ratio is 1. tests/e2e/test_objective.py checks the ratios of a step that has one."""
    scores = {truth: grade(text, truth) for truth, text in ORACLES.items()}
    planned = planned_advantages(run.rollouts(1), scores)
    [trained] = run.calls("train", 1)
    of_each_token = [planned[row["key"]] for row in trained for _ in row["responses"]]
    assert abs(fmean(of_each_token)) > 1e-3
    assert run.metrics(1)["actor/pg_loss"] == pytest.approx(-fmean(of_each_token), abs=1e-5)


def test_the_metrics_of_the_release_are_logged_without_an_old_pass_too(run):
    expected = released_names(OF_THE_METHOD + OF_THE_ROLLOUTS) - {"actor/entropy_loss"}
    expected.add("val-core/mine/acc/mean@1")
    assert expected - run.metrics(1).keys() == set()


def test_the_update_is_the_policy_gradient_and_the_sampler_gets_the_new_weights(run):
    [first], [second] = run.calls("train", 1), run.calls("train", 2)
    model = model_after_update(first)
    assert (log_probs(model, second[0]) - log_probs(make_model(), second[0])).abs().max() > 0.01
    assert_same_gradient(*run.gradients(1), flat_gradient(model))
    assert_scored_by(model, [row for row in second if row["session"] < N], "rollout_log_probs")


def test_the_metrics_of_verl_describe_all_sampled_rows_and_no_oracle(run):
    rollouts, metrics = run.rollouts(1), run.metrics(1)
    assert sorted(session for _, session in rollouts) == sorted([*range(N)] * len(CASES))
    assert metrics["critic/score/mean"] == pytest.approx(fmean(row["score"] for row in rollouts.values()))
    assert metrics["critic/rewards/max"] == pytest.approx(max(row["score"] for row in rollouts.values()))
    assert metrics["critic/rewards/max"] < 1
    tokens = N * len(CASES) * (metrics["prompt_length/mean"] + metrics["response_length/mean"])
    assert tokens == pytest.approx(metrics["perf/total_num_tokens"])
    assert metrics["response_length/mean"] >= fmean(len(row["output"]) for row in rollouts.values())
    assert metrics["training/rollout_probs_diff_max"] < 1e-4


def test_validation_never_sees_an_oracle(run):
    responses = [line["response"] for line in run.read("scored.jsonl") if line["split"] == "val"]
    assert len(responses) == 3  # one sample, before training and after each step
    assert "=v" not in responses


def test_bad_oracles_are_counted_at_every_step_and_named_once(run):
    for metrics in map(run.metrics, (1, 2)):
        assert [metrics[f"orarl/oracles_{fault}"] for fault in ("missing", "too_long", "rejected")] == [1, 1, 1]
        assert (metrics["orarl/oracle_rows_forced"], metrics["orarl/oracles_beaten"]) == (3, 1)
    named = [line for line in run.log.splitlines() if "trains without an oracle" in line]
    assert len(named) == 3
    for line, (index, reason) in zip(named, [(3, "scored 0"), (4, "takes 41 tokens"), (5, "is empty")], strict=True):
        assert f"index {index}" in line
        assert reason in line


def test_changed_settings_are_announced(run):
    assert "rollout.name=transformers" in run.log
    assert run.log.count("Fast paths: skip_old_pass is on; response_logits is on; shared_prompt is on.") == 1


def test_the_update_describes_the_kept_rollouts_and_computes_each_prompt_once(run):
    [rows], metrics = run.calls("train", 1), run.metrics(1)
    logits = [response_logits(make_model(), r["prompts"], r["responses"]) for r in rows if r["session"] != N]
    entropy = Categorical(logits=torch.cat(logits) / TEMPERATURE).entropy().mean().item()
    assert metrics["actor/entropy"] == pytest.approx(entropy, rel=1e-5)
    assert metrics["rollout_corr/kl"] == pytest.approx(0, abs=1e-5)
    prompts, answers = ({(*row["prompts"], *row[part]) for row in rows} for part in ("prompts", "responses"))
    once = sum(map(len, prompts)) / 2 + sum(len(row["responses"]) for row in rows)
    assert (metrics["speed/computed_tokens"], len(answers)) == (once, len(rows))
