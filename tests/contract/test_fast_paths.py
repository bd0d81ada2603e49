"""Which fast paths a command gets, and the reason for each that it does not."""

import json

import pytest
from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync

from orarl.integrations.verl_plugin.startup.preflight import check_config
from orarl.integrations.verl_plugin.startup.run_setup import choose_fast_paths
from orarl.integrations.verl_plugin.trainer.v1 import V1Trainer
from tests.architectures import make_architecture
from tests.verl_config import verl_config

ACTOR, CORRECTION = "actor_rollout_ref.actor", "algorithm.rollout_correction"
OLD, LOGITS, SHARED = "skip_old_pass", "response_logits", "shared_prompt"
BASE = ("algorithm.adv_estimator=orarl", "actor_rollout_ref.rollout.n=8", "data.train_batch_size=256")
TEACHER = "++algorithm.orarl={opd:{weight:1},teacher:{path:any}}"


def choose(*overrides, kind="llama", teacher=None, **changes):
    config = verl_config(*BASE, *overrides)
    active, line = choose_fast_paths(config, check_config(config), make_architecture(kind, **changes).config, teacher)
    assert dict(config.actor_rollout_ref.orarl_speed) == vars(active)
    return {name for name, is_on in vars(active).items() if not is_on}, line


@pytest.mark.parametrize(
    ("overrides", "off", "reason"),
    [
        ([], set(), "shared_prompt is on."),
        (
            [f"{CORRECTION}.rollout_is=token", f"{CORRECTION}.rollout_rs=token_k1", f"{ACTOR}.use_kl_loss=true"],
            set(),
            "",
        ),
        ([f"{CORRECTION}.bypass_mode=true", "actor_rollout_ref.model.use_fused_kernels=true"], set(), ""),
        ([f"{ACTOR}.ppo_epochs=2", f"{ACTOR}.ppo_mini_batch_size=128"], set(), ""),
        (["algorithm.use_kl_in_reward=true"], {OLD}, "before rows are chosen"),
        ([f"{CORRECTION}.rollout_is=token", f"{CORRECTION}.rollout_is_batch_normalize=true"], {OLD}, "whole batch"),
        ([f"{CORRECTION}.rollout_rs=token_k1", TEACHER], {OLD}, "rollout_rs leaves"),
        ([f"{CORRECTION}.rollout_rs=token_k1", "+orarl=fast", "algorithm.adv_estimator=rloo"], {OLD}, "rloo may read"),
        ([f"{ACTOR}.calculate_sum_pi_squared=true"], {OLD}, "needs that pass"),
        (["++algorithm.orarl.speed.response_logits=false"], {LOGITS}, "speed.response_logits=false"),
        ([f"{ACTOR}.ulysses_sequence_parallel_size=2"], {LOGITS, SHARED}, "sequence parallelism"),
        (["model_engine=megatron"], {OLD, LOGITS, SHARED}, "not for megatron"),
        ([f"{ACTOR}.policy_loss.loss_mode=kl_cov"], {SHARED}, "which rows share a micro-batch"),
    ],
)
def test_a_setting_turns_off_only_what_it_must(overrides, off, reason):
    found, line = choose(*overrides)
    assert found == off
    assert reason in line


def test_the_model_the_teacher_and_an_adapter_have_their_say(tmp_path):
    assert choose(kind="gemma2")[0] == {SHARED}
    assert not any(choose(kind=kind)[0] for kind in ("qwen3_5", "qwen3_next", "gemma3", "gpt_oss"))
    assert choose(attention_dropout=0.1)[0] == {OLD, SHARED}
    assert "response_logits is on, but not in chunks" in choose(kind="gemma2")[1]
    assert "shared_prompt is on, but not for the teacher" in choose(teacher=make_architecture("gemma2").config)[1]
    (tmp_path / "adapter_config.json").write_text(json.dumps({"lora_dropout": 0.05}))
    assert choose(f"actor_rollout_ref.model.lora_adapter_path='{tmp_path}'")[0] == {OLD, SHARED}


def test_grpo_gets_them_only_by_the_preset():
    configs = [verl_config("algorithm.adv_estimator=grpo", *preset) for preset in ([], ["+orarl=fast"])]
    assert [type(PPOTrainerSync.__new__(PPOTrainerSync, config=c)) for c in configs] == [PPOTrainerSync, V1Trainer]
