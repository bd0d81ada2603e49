"""The objective's presets and refusals, on verl's real config."""

import asyncio
import re
import sys

import numpy as np
import pytest
import torch
from verl import DataProto
from verl.trainer.ppo.reward import load_reward_manager
from verl.trainer.ppo.utils import need_critic, need_reference_policy

from orarl import OraRLError
from orarl.config import Settings
from orarl.integrations.verl_plugin import switch
from orarl.integrations.verl_plugin.startup.overrides import adjust_for_objective
from orarl.integrations.verl_plugin.startup.preflight import check_config, prepare_launch
from tests.tiny_model import make_tokenizer
from tests.verl_config import verl_config

ACTOR, OURS = "actor_rollout_ref.actor", "++algorithm.orarl"
OPD = "+orarl=opd algorithm.orarl.teacher.path=big"
ANCHOR = f"{OPD} {OURS}.anchor.weight=1"


def launch(command):
    config = verl_config(*command.split())
    assert prepare_launch(config)
    return config, check_config(config).objective


@pytest.mark.parametrize(
    ("command", "estimator", "weights"),
    [
        (OPD, "grpo", (1, 0)),
        (f"{OPD} algorithm.adv_estimator=grpo {OURS}.opd.task_weight=1 {OURS}.opd.weight=0.2", "grpo", (0.2, 1)),
        (f"{OPD} algorithm.adv_estimator=orarl", "orarl", (1, 1)),
        (OPD.replace("=opd", "=[paper,opd]"), "orarl", (1, 1)),
        (OPD.replace("=opd", "=[opd,paper]"), "orarl", (1, 1)),
        (f"{ACTOR}.policy_loss.loss_mode=opd {OURS}.teacher.path=big", "grpo", (1, 0)),
        (
            f"+orarl=paper {ACTOR}.policy_loss.loss_mode=gspo {OURS}.teacher.path=big {OURS}.opd.weight=2",
            "orarl",
            (2, 1),
        ),
        ("+orarl=paper", "orarl", (0, 1)),
    ],
)
def test_the_weights_follow_the_loss_and_the_estimator_and_no_other_model_starts(command, estimator, weights):
    config, objective = launch(command)
    assert (config.algorithm.adv_estimator, (objective.opd.weight, objective.opd.task_weight)) == (estimator, weights)
    assert not need_critic(config)
    assert not need_reference_policy(config)


def test_the_anchored_preset_s_values():
    config, objective = launch("+orarl=anchored algorithm.orarl.teacher.path=big algorithm.orarl.offline.path=a.csv")
    actor = config.actor_rollout_ref.actor
    assert (objective.anchor.weight, objective.offline.weight, objective.opd.weight) == (0.05, 0.15, 0)
    assert (actor.clip_ratio_low, actor.clip_ratio_high, actor.entropy_coeff) == (0.2, 0.2, 0.01)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("+orarl=opd", "opd.weight=1.0 needs a teacher. Set algorithm.orarl.teacher.path"),
        ("+orarl=anchored algorithm.orarl.teacher.path=big", "offline.weight=0.15 needs demonstrations. Set it to 0"),
        (f"{OPD} {OURS}.techer.offload=true", "techer is not a setting. Did you mean teacher.offload?"),
        (
            f"{OPD} {OURS}.teacher.template=Hint",
            "teacher.template must be text that contains {prompt} and {annotation}",
        ),
        (f"{OPD} {OURS}.teacher.temperature=0", "teacher.temperature must be a finite number above 0"),
        (f"{OPD} {OURS}.anchor.weight=-1", "anchor.weight must be a finite number of at least 0"),
        (f"{OPD} {OURS}.offline.path=[a,b]", "offline.path must be one path"),
        (f"{OPD} {OURS}.offline.origin_weights=0", "offline.origin_weights must map origins to weights"),
        (f"{OPD} {OURS}.guards.on_nonfinite=skp", "Did you mean skip?"),
        (f"{OPD} {OURS}.guards.kl_limit=1", "Set algorithm.orarl.guards.kl_every"),
        (f"{OPD} algorithm.adv_estimator=rloo {OURS}.scaling.per_task=true", "per_task scales only the advantages"),
        (f"{OURS}.guards.kl_every=1", "adv_estimator=gae is not supported beside the objective's terms"),
        (f"+orarl=paper {OURS}.teacher.server=http://a/v1 {OURS}.anchor.weight=1", "anchor.weight=1.0 needs a teacher"),
        (f"{OPD} critic.enable=true", "critic.enable=True is not supported"),
        (
            f"{OPD} skip.rollout_tq.enable=true",
            "the trainer that adds the objective's terms and the fast paths lacks it",
        ),
        (f"{OPD} model_engine=megatron", "strategy=megatron is not supported"),
        (f"{ANCHOR} actor_rollout_ref.model.use_fused_kernels=true", "use_fused_kernels=True is not supported"),
        (f"{ANCHOR} {ACTOR}.fsdp_config.ulysses_sequence_parallel_size=2", "parallel_size=2 is not supported"),
        (f"+orarl=paper {OURS}.opd.task_weight=0", "task_weight weighs the PPO half of that loss alone. Set it to opd"),
        (f"algorithm.adv_estimator=grpo {OURS}.teacher.path=t {OURS}.opd.weight=1", "GRPO has no group to compare"),
        (
            f"+orarl=no_pruning model_engine=megatron {OURS}.guards.on_nonfinite=skip",
            "may step before it reports a NaN",
        ),
        (f"+orarl=sft {OURS}.scaling.per_task=true", "SFT trains on the oracles alone"),
    ],
)
def test_a_wrong_setting_names_its_fix(command, message):
    with pytest.raises(OraRLError, match=re.escape(message)):
        launch(command)


def test_a_setting_of_the_method_is_pointed_out_where_only_the_objective_runs(caplog):
    launch(OPD)
    assert "no effect" not in caplog.text
    launch(f"{OPD} {OURS}.prune=false")
    assert "algorithm.orarl.prune has no effect" in caplog.text


def test_opd_alone_scores_what_verl_can_and_gives_the_rest_0():
    config, objective = launch(OPD)
    assert adjust_for_objective(config, Settings(objective=objective))
    tokens = torch.tensor([make_tokenizer().encode("#### 4")])

    async def score(**columns):
        columns = {name: np.array([value]) for name, value in columns.items()}
        row = DataProto.from_dict({"responses": tokens, "attention_mask": torch.ones_like(tokens)}, columns)
        return (await load_reward_manager(config, make_tokenizer()).run_single(row))["reward_score"]

    truth = {"reward_model": {"ground_truth": "4"}}
    samples = {"data_source": "openai/gsm8k", **truth}, {"data_source": "mine", **truth}, {}
    assert [asyncio.run(score(**sample)) for sample in samples] == [1, 0, 0]


@pytest.mark.parametrize("override", ["reward.custom_reward_function.path=mine.py", f"{OURS}.opd.task_weight=1"])
def test_a_reward_that_the_user_gave_or_that_trains_stays_strict(override):
    config, objective = launch(f"{OPD} {override}")
    assert (adjust_for_objective(config, Settings(objective=objective)), config.reward.reward_manager.name) == (
        [],
        "naive",
    )


@pytest.mark.parametrize("override", ["+orarl=opd", f"{ACTOR}.policy_loss.loss_mode=opd", f"{OURS}.anchor.weight=1"])
def test_a_term_is_not_lost_where_verl_did_not_load_the_plugin(monkeypatch, override):
    monkeypatch.delitem(sys.modules, "orarl.integrations.verl_plugin.entry")
    switch.require_loaded(["algorithm.adv_estimator=grpo"])
    with pytest.raises(OraRLError, match="did not load the orarl plugin"):
        switch.require_loaded(["algorithm.adv_estimator=grpo", override])
