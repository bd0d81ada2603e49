"""What `+orarl=rehearsal` keeps of a GPU command and what it replaces, and its stand-ins for a GPU's kernels."""

import itertools

import pytest
import torch
from omegaconf import OmegaConf

from orarl import OraRLError
from orarl.integrations.verl_cpu.preset import replace_hardware
from orarl.models.cpu import kernels
from tests.verl_config import verl_config

ACTOR, MODEL = "actor_rollout_ref.actor", "actor_rollout_ref.model"
COMMAND = (
    "+orarl=rehearsal",
    "algorithm.adv_estimator=orarl",
    "actor_rollout_ref.rollout.name=vllm",
    f"{ACTOR}.use_dynamic_bsz=true",
    "trainer.n_gpus_per_node=2",
)
ALWAYS = {"rollout.name", "rollout.dtype", "rollout.tensor_model_parallel_size", "actor.fsdp_config.use_torch_compile"}


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr("orarl.integrations.verl_cpu.preset.count_cores", lambda: 4)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


def replaced_in(*overrides):
    """Beyond those of every command. The list is complete if it turns the command's config into the run's."""
    config, before = verl_config(*COMMAND, *overrides), verl_config(*COMMAND, *overrides)
    listed = dict(change.split("=") for change in replace_hardware(config))
    for key in listed:
        key = key if key.startswith("trainer") else f"actor_rollout_ref.{key}"
        OmegaConf.update(before, key, OmegaConf.select(config, key), force_add=True)
    assert OmegaConf.to_yaml(before) == OmegaConf.to_yaml(config)
    return {key: value for key, value in listed.items() if key not in ALWAYS}


@pytest.mark.parametrize(
    "override",
    [
        f"{ACTOR}.strategy=fsdp",
        f"{ACTOR}.strategy=fsdp2",
        f"+{ACTOR}.fsdp_config.mixed_precision.param_dtype=fp32",
        f"{ACTOR}.fsdp_config.model_dtype=bf16",
        f"{ACTOR}.fsdp_config.param_offload=true",
        f"{ACTOR}.ulysses_sequence_parallel_size=2",
        f"{MODEL}.use_remove_padding=false",
        f"{MODEL}.enable_gradient_checkpointing=false",
        f"{MODEL}.enable_activation_offload=true",
        f"{MODEL}.use_fused_kernels=true",
    ],
)
def test_what_a_cpu_can_do_stays(override):
    assert replaced_in(override) == {}


@pytest.mark.parametrize(
    ("overrides", "replaced"),
    [
        ([f"{MODEL}.lora_rank=8"], {"model.lora.merge": "True"}),
        ([f"{MODEL}.use_liger=true"], {"model.use_liger": "False"}),
        (
            [f"{MODEL}.use_fused_kernels=true", f"{MODEL}.fused_kernel_options.impl_backend=triton"],
            {"model.fused_kernel_options.impl_backend": "torch"},
        ),
        (
            [f"+{MODEL}.override_config.attn_implementation=flash_attention_3"],
            {"model.override_config.attn_implementation": "flash_attention_2"},
        ),
        (["trainer.n_gpus_per_node=8", "trainer.nnodes=4"], {"trainer.nnodes": "1", "trainer.n_gpus_per_node": "4"}),
        (["trainer.n_gpus_per_node=6"], {"trainer.n_gpus_per_node": "3"}),
        (["trainer.n_gpus_per_node=16", f"{ACTOR}.ulysses_sequence_parallel_size=8"], {"trainer.n_gpus_per_node": "8"}),
    ],
)
def test_the_rest_is_replaced_and_listed(overrides, replaced):
    assert replaced_in(*overrides) == replaced


def test_another_engine_is_refused():
    with pytest.raises(OraRLError, match="rehearsal trains with verl's FSDP engines"):
        replace_hardware(verl_config(*COMMAND, "model_engine=megatron"))


@pytest.mark.parametrize(("window", "cap", "has_sinks"), itertools.product((None, 2), (0, 1.5), (False, True)))
def test_the_stand_in_for_flash_attention_keeps_packed_rows_apart(window, cap, has_sinks):
    random, bounds = torch.Generator().manual_seed(0), torch.tensor([0, 5, 6, 12])
    query, key, value = (torch.randn(12, heads, 8, generator=random) for heads in (4, 2, 2))
    sinks = torch.randn(4, generator=random) if has_sinks else None
    options = {"causal": True, "softcap": cap, "s_aux": sinks} | ({"window_size": (window, window)} if window else {})
    found = kernels.flash_attn_varlen_func(query, key, value, bounds, bounds, 6, 6, **options)
    for token, head in itertools.product(range(12), range(4)):
        seen = slice(max(bounds[bounds <= token].max(), token - (window or 12)), token + 1)
        scores = key[seen, head // 2] @ query[token, head] / 8**0.5
        weights = (cap * (scores / cap).tanh() if cap else scores).exp()
        total = weights.sum() + (sinks[head].exp() if has_sinks else 0)
        torch.testing.assert_close(found[token, head], weights @ value[seen, head // 2] / total)


def test_a_product_of_bfloat16_is_rounded_once():
    left, right = (torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0)) * 4).round().bfloat16()
    assert kernels._multiply("mm", left, right).equal((left.double() @ right.double()).bfloat16())
