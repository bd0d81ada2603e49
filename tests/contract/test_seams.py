"""How a run chooses our trainers, and that a run which does not ask for them meets none of our code."""

import json
import subprocess
import sys

import pytest
from verl.trainer.ppo.ray_trainer import RayPPOTrainer
from verl.trainer.ppo.v1.trainer_colocate_async import PPOTrainerColocateAsync
from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync

from orarl.integrations.verl_plugin.startup.requirements import split_of_role
from orarl.integrations.verl_plugin.trainer.legacy import LegacyTrainer
from orarl.integrations.verl_plugin.trainer.v1 import AsyncTrainer, V1Trainer
from orarl.training.placement import Split
from tests.verl_config import verl_config


@pytest.mark.parametrize(
    ("stock", "ours"),
    [(PPOTrainerSync, V1Trainer), (PPOTrainerColocateAsync, AsyncTrainer), (RayPPOTrainer, LegacyTrainer)],
)
def test_only_the_switch_chooses_our_trainer(stock, ours):
    configs = [verl_config(f"algorithm.adv_estimator={estimator}") for estimator in ("grpo", "orarl")]
    assert [type(stock.__new__(stock, config=config)) for config in configs] == [stock, ours]


@pytest.mark.parametrize(
    "override",
    ["+orarl=opd", "actor_rollout_ref.actor.policy_loss.loss_mode=opd", "++algorithm.orarl.guards.kl_every=1"],
)
def test_the_objective_chooses_it_under_grpo_too(override):
    config = verl_config("algorithm.adv_estimator=grpo", override)
    assert type(PPOTrainerSync.__new__(PPOTrainerSync, config=config)) is V1Trainer


@pytest.mark.parametrize(
    ("settings", "group"),
    [
        ([], 1),
        (["virtual_pipeline_model_parallel_size=2"], 4),
        (
            [
                "virtual_pipeline_model_parallel_size=2",
                "override_transformer_config.microbatch_group_size_per_vp_stage=8",
            ],
            8,
        ),
    ],
)
def test_megatron_s_groups_of_micro_batches_are_read_from_the_config(settings, group):
    overrides = [f"++actor_rollout_ref.actor.megatron.{item}" for item in ["pipeline_model_parallel_size=4", *settings]]
    roles = verl_config("model_engine=megatron", *overrides).actor_rollout_ref
    assert split_of_role(roles.actor, 2) == split_of_role(roles.ref, 2) == Split(2, group)


def test_importing_verl_loads_no_heavy_library_and_never_the_cpu_back_end():
    """Every process of every verl run pays for what this import loads."""
    code = """
import json, sys, verl
loaded = list(sys.modules)
from verl.plugin.platform import get_platform
from verl.workers.rollout.base import _ROLLOUT_REGISTRY
print(json.dumps([loaded, type(get_platform()).__module__, list(_ROLLOUT_REGISTRY.values())]))
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    loaded, platform, rollouts = json.loads(output.splitlines()[-1])
    assert {"matplotlib", "openai", "pebble", "pydantic", "scipy"} & set(loaded) == set()
    assert {name.partition(".")[0] for name in [platform, *rollouts]} == {"verl"}
