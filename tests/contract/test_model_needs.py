"""Settings of verl that are turned off or refused for a model. tests/distributed holds the gradient that follows."""

import pytest

from orarl import OraRLError
from orarl.integrations.verl_plugin.startup.overrides import adjust_for_model
from tests.architectures import make_architecture
from tests.verl_config import verl_config

MODEL = "actor_rollout_ref.model"
SPLIT = "actor_rollout_ref.actor.ulysses_sequence_parallel_size"


@pytest.mark.parametrize(
    ("kind", "targets", "off", "reason"),
    [
        ("llama", "all-linear", None, None),
        ("qwen3_5", "all-linear", None, None),
        ("llama", "[q_proj,lm_head]", "use_fused_kernels", "the adapter on the last layer"),
        ("llama", "'.*(q_proj|lm_head)'", "use_fused_kernels", "the adapter on the last layer"),
        ("gemma2", "all-linear", "use_fused_kernels", "the cap on the logits of gemma2"),
        ("qwen3_next", "all-linear", "use_remove_padding", "carry one row into the next"),
    ],
)
def test_a_setting_that_would_give_a_wrong_gradient_is_turned_off_with_its_reason(kind, targets, off, reason):
    config = verl_config(f"{MODEL}.use_fused_kernels=true", f"{MODEL}.lora_rank=4", f"{MODEL}.target_modules={targets}")
    changes = adjust_for_model(config, make_architecture(kind).config)
    for name in ("use_fused_kernels", "use_remove_padding"):
        assert config.actor_rollout_ref.model[name] == (name != off)
    assert [f"{off}=False, because" in change and reason in change for change in changes] == ([True] if off else [])


@pytest.mark.parametrize(("kind", "is_needed"), [("llama", False), ("qwen3_5", True), ("gpt_oss", True)])
def test_activation_offload_brings_checkpointing_where_it_is_wrong_alone(kind, is_needed):
    config = verl_config(f"{MODEL}.enable_activation_offload=true", f"{MODEL}.enable_gradient_checkpointing=false")
    assert len(adjust_for_model(config, make_architecture(kind).config)) == is_needed
    assert config.actor_rollout_ref.model.enable_gradient_checkpointing == is_needed


def test_gemma_3_is_refused_under_the_transformers_that_cannot_train_it(monkeypatch):
    assert adjust_for_model(verl_config(), make_architecture("gemma3").config) == []
    monkeypatch.setattr("orarl.integrations.verl_plugin.startup.overrides.version", lambda _: "5.5.3")
    with pytest.raises(OraRLError, match=r"transformers 5\.5\.3 trains Gemma 3 only.*transformers==5\.9\.0"):
        adjust_for_model(verl_config(), make_architecture("gemma3").config)
    assert adjust_for_model(verl_config(), make_architecture("gemma3_text").config) == []


def test_recurrent_layers_are_split_over_ranks_only_where_verl_can_do_that():
    assert adjust_for_model(verl_config(f"{SPLIT}=2"), make_architecture("qwen3_5").config) == []
    for kind, preset in (("qwen3_next", []), ("qwen3_5", ["+orarl=rehearsal"])):
        with pytest.raises(OraRLError, match=f"{kind} models cannot hand their state.* Set {SPLIT}=1"):
            adjust_for_model(verl_config(f"{SPLIT}=2", *preset), make_architecture(kind).config)
