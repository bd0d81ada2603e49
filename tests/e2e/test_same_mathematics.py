"""One recipe in both trainers, on other ranks and micro-batches: the same rollouts, kept rows, gradients and metrics.

Three prompts make one update of two and one of a single prompt, so every run pads.
"""

import copy
from dataclasses import dataclass

import pytest
import torch
from verl.utils.config import omega_conf_to_dataclass

from tests.e2e.launching import CUSTOM_REWARD, KEEP_BARE, LEGACY, TEMPERATURE, TINY_RUN, V1, train_tiny_model
from tests.e2e.reference import assert_scored_by, log_probs, planned_advantages, real
from tests.tiny_model import make_model
from tests.verl_config import verl_config
from tests.verl_data import row
from tests.whole_batch import assert_same_gradient, whole_batch_gradient

ACTOR, CORRECTION = "actor_rollout_ref.actor", "algorithm.rollout_correction"
N, RATE, KL, STEPS = 5, 0.1, 0.05, (1, 2)
TRUTHS = ("a", "bb", "cccccc")
COMMON = (
    "algorithm.adv_estimator=orarl",
    "++algorithm.orarl.keep_negative=1",
    CUSTOM_REWARD,
    KEEP_BARE,
    f"actor_rollout_ref.rollout.n={N}",
    "actor_rollout_ref.rollout.top_k=40",  # makes the sampler differ from the actor
    f"{ACTOR}.ppo_mini_batch_size=2",
    f"{ACTOR}.ppo_epochs=2",
    f"{ACTOR}.optim.lr={RATE}",
)
TWO_RANKS = ("trainer.n_gpus_per_node=2",)  # with micro-batches of one row, some of them padding alone
DYNAMIC = (f"{ACTOR}.use_dynamic_bsz=true", f"{ACTOR}.ppo_max_token_len_per_gpu=128")
WHOLE = (f"{ACTOR}.ppo_micro_batch_size_per_gpu=6", "trainer.balance_batch=false")
REJECTION = ("rollout_rs=token_k1", "rollout_rs_threshold=1.48")


@dataclass(frozen=True)
class Case:
    recipe: tuple
    v1: tuple
    legacy: tuple
    presets: tuple = ()
    correct: bool = True


CASES = {
    "kl_in_reward": Case(
        (
            "algorithm.use_kl_in_reward=true",
            f"algorithm.kl_ctrl.kl_coef={KL}",
            f"{CORRECTION}.rollout_is=token",
            *(f"{CORRECTION}.{setting}" for setting in REJECTION),
            f"{ACTOR}.use_kl_loss=true",
            f"{ACTOR}.kl_loss_coef=0.1",
            f"{ACTOR}.clip_ratio_high=0.28",
        ),
        v1=DYNAMIC,
        legacy=TWO_RANKS,
    ),
    "bypass": Case(
        (
            f"{CORRECTION}.bypass_mode=true",
            f"{ACTOR}.policy_loss.loss_mode=bypass_mode",
            *(f"+{ACTOR}.policy_loss.rollout_correction.{setting}" for setting in REJECTION),
            f"{ACTOR}.loss_agg_mode=seq-mean-token-sum-norm",
        ),
        v1=TWO_RANKS,
        legacy=WHOLE,
    ),
    "gspo": Case(
        (f"{ACTOR}.policy_loss.loss_mode=gspo", f"{ACTOR}.loss_agg_mode=seq-mean-token-mean"),
        v1=WHOLE,
        legacy=TWO_RANKS + DYNAMIC,
        presets=("no_correction",),
        correct=False,
    ),
}


@pytest.fixture(
    scope="module", params=[pytest.param(n, marks=[pytest.mark.slow] * (n != "kl_in_reward")) for n in CASES]
)
def case(request):
    return CASES[request.param]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, case):
    rows = [row("mine", f"Say {truth}.", truth, index=0, split="train", oracle=f"={truth}") for truth in TRUTHS]
    return [
        train_tiny_model(tmp_path_factory.mktemp("same"), rows, *COMMON, *case.recipe, *setup, presets=case.presets)
        for setup in ((V1, *case.v1), (LEGACY, *case.legacy))
    ]


@pytest.fixture(scope="module")
def replay(case, runs):
    """By step: the model before it, and each update's gradient and metrics, from V1's rows."""
    config = verl_config("+orarl=cpu", *TINY_RUN, *COMMON, *case.recipe, f"{ACTOR}.loss_scale_factor=40")
    actor, model, steps = omega_conf_to_dataclass(config.actor_rollout_ref.actor), make_model().double(), {}
    for step in STEPS:
        steps[step] = copy.deepcopy(model), []
        for rows in runs[0].calls("train", step):
            steps[step][1].append(whole_batch_gradient(model, real(rows), actor, TEMPERATURE))
            torch.optim.SGD(model.parameters(), RATE).step()
    return steps


@pytest.mark.parametrize("step", STEPS)
def test_the_seed_gives_both_the_same_rollouts(runs, step):
    v1, legacy = ({key: (row["output"], row["score"]) for key, row in run.rollouts(step).items()} for run in runs)
    assert len(set(v1.values())) > N * (len(TRUTHS) - 1)
    assert v1 == legacy


@pytest.mark.parametrize("step", STEPS)
def test_each_update_trains_the_planned_rows_of_its_own_prompts(case, runs, replay, step):
    penalties = None
    if "algorithm.use_kl_in_reward=true" in case.recipe:
        passed = real(runs[0].calls("infer", step)[0])
        assert len(passed) == len(TRUTHS) * (N + 1)
        kl = {row["key"]: log_probs(replay[step][0], row) - log_probs(make_model(), row) for row in passed}
        penalties = {key: KL * value.sum().item() for key, value in kl.items()}
        assert (max(map(abs, penalties.values())) > 0.01) == (step == 2)
    method = {"keep_negative": 1, "correct": case.correct}
    expected = planned_advantages(runs[0].rollouts(step), dict.fromkeys(TRUTHS, 1), penalties, **method)
    for run in runs:
        updates = [real(rows) for rows in run.calls("train", step)]
        assert [sorted(row["key"] for row in rows) for rows in updates] == 2 * [
            sorted(key for key in expected if key[0] in {f"Say {truth}." for truth in truths})
            for truths in (TRUTHS[:2], TRUTHS[2:])
        ]
        for trained in updates[0] + updates[1]:
            advantages = [expected[trained["key"]] * counts for counts in trained["response_mask"]]
            assert trained["advantages"] == pytest.approx(advantages, abs=1e-5)


@pytest.mark.parametrize("step", STEPS)
def test_an_oracle_has_the_actor_s_log_probs_and_is_never_corrected(case, runs, replay, step):
    bypasses = f"{CORRECTION}.bypass_mode=true" in case.recipe
    for run in runs:
        rows = [row for rows in run.calls("train", step) for row in real(rows)]
        oracles, rollouts = ([row for row in rows if (row["session"] == N) == flag] for flag in (True, False))
        assert_scored_by(replay[step][0], oracles if bypasses else rows, "old_log_probs")
        assert {value for row in oracles for value in row["response_mask"] + row.get("rollout_is_weights", [])} == {1}
        if bypasses:
            assert all(row["old_log_probs"] == row["rollout_log_probs"] for row in rollouts)
            assert {row["session"] for rows in run.calls("infer", step) for row in rows} == {N}
        if f"{CORRECTION}.rollout_is=token" in case.recipe:
            assert {value for row in rollouts for value in row["response_mask"]} == {0, 1}


@pytest.mark.parametrize("step", STEPS)
def test_both_take_the_gradient_of_the_whole_update(runs, replay, step):
    assert replay[step][1][0][0].norm() > 0.01  # a later update may have every ratio clipped
    for v1, legacy, (expected, _) in zip(*(run.gradients(step) for run in runs), replay[step][1], strict=True):
        assert_same_gradient(v1, legacy)
        assert_same_gradient(v1, expected)
        assert_same_gradient(legacy, expected)


@pytest.mark.parametrize("step", STEPS)
def test_the_metrics_agree_and_count_no_padding(case, runs, replay, step):
    v1, legacy = (run.metrics(step) for run in runs)
    shared = ("orarl/", "critic/score/", "critic/rewards/", "response_length/m", "rollout_corr/", "actor/")
    others, exact = ("actor/perf/",), ["actor/pg_loss", "actor/ppo_kl", "actor/pg_clipfrac"]
    if case is CASES["bypass"]:  # this loss rejects tokens itself, and describes what is left of each micro-batch
        others, exact = (*others, "actor/rollout_corr/", *exact[1:]), exact[:1]
    expected = {name: value for name, value in v1.items() if name.startswith(shared) and not name.startswith(others)}
    assert {name: legacy[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert v1["orarl/padding_rows"] == 3
    assert ("actor/reward_kl_penalty" in v1) == (case is CASES["kl_in_reward"])
    for name in exact:
        assert v1[name] == pytest.approx(sum(metrics[name] for _, metrics in replay[step][1]) / 4, abs=1e-5)
    tokens = sum(len(r["prompts"] + r["responses"]) for rows in runs[0].calls("train", step)[:2] for r in real(rows))
    assert sorted(metrics["global_seqlen/mean"] for metrics in (v1, legacy)) == [tokens / 2, tokens]
