"""What we rely on in verl, and that a run which does not ask for us meets none of our code."""

import inspect
import json
import subprocess
import sys

import pytest
from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync

from orarl.integrations.verl_plugin.batch_sizes import Split
from orarl.integrations.verl_plugin.trainer_v1 import OraRLTrainer
from tests.verl_config import verl_config

OVERRIDDEN = {
    "__init__": ["config"],
    "_init_dataloader": [],
    "_submit_batch_to_rollout": ["batch"],
    "_step_once": ["metrics", "timing_raw", "sample_batch_size"],
    "_balance_batch": ["batch", "metrics", "logging_prefix", "keep_minibatch"],
    "_get_required_batch_multiple": ["dp_size"],
    "_compute_old_log_prob": ["batch", "metrics"],
    "_compute_ref_log_prob": ["batch", "metrics"],
    "_compute_advantage": ["batch", "metrics"],
    "_update_actor": ["batch", "metrics"],
}


def test_the_methods_that_we_override_have_the_signatures_that_we_expect():
    ours = [name for name, value in vars(OraRLTrainer).items() if inspect.isfunction(value)]
    stock = {name: getattr(PPOTrainerSync, name) for name in ours if hasattr(PPOTrainerSync, name)}
    assert {name: list(inspect.signature(method).parameters)[1:] for name, method in stock.items()} == OVERRIDDEN


@pytest.mark.parametrize(("estimator", "expected"), [("grpo", PPOTrainerSync), ("orarl", OraRLTrainer)])
def test_only_the_switch_chooses_our_trainer(estimator, expected):
    config = verl_config(f"algorithm.adv_estimator={estimator}", "actor_rollout_ref.rollout.n=8")
    assert type(PPOTrainerSync(config)) is expected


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
    assert Split.of_role(roles.actor, 2) == Split.of_role(roles.ref, 2) == Split(2, group)


def test_importing_verl_loads_little_and_never_the_cpu_back_end():
    code = """
import json, sys, verl
loaded = [name for name in sys.modules if name.startswith("orarl.")]
from verl.plugin.platform import get_platform
from verl.workers.rollout.base import _ROLLOUT_REGISTRY
print(json.dumps([loaded, type(get_platform()).__module__, list(_ROLLOUT_REGISTRY.values())]))
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    loaded, platform, rollouts = json.loads(output.splitlines()[-1])
    assert "orarl.integrations.verl_plugin.entry" in loaded
    assert [name for name in loaded if "verl_cpu." in name or "trainer_v1" in name or "algorithm" in name] == []
    assert {name.partition(".")[0] for name in [platform, *rollouts]} == {"verl"}
