"""`orarl export`, on the rarer kinds of checkpoint. tests/e2e/test_after_training.py has those of real launches."""

import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from orarl.cli.main import main
from orarl.training.run_record import FILE, RunRecord
from tests.tiny_model import make_model, make_tokenizer, save_tiny_model

ACTOR, TOKENS = Path("run/global_step_3/actor"), torch.arange(5, 45)[None]


def adapt(model, **options):
    torch.manual_seed(0)
    options = {"r": 2, "lora_alpha": 6, "target_modules": "all-linear", **options}
    return get_peft_model(model, LoraConfig(**options, init_lora_weights=False)).eval(), options


def save(model, keep="", adapter=None):
    """As verl saves one rank. With `adapter`, the run has left its record too."""
    for part in (make_model().config, make_tokenizer()):
        part.save_pretrained(ACTOR / "huggingface")
    Path("run/latest_checkpointed_iteration.txt").write_text("3")
    torch.save({k: v for k, v in model.state_dict().items() if keep in k}, ACTOR / "model_world_size_1_rank_0.pt")
    (ACTOR / "lora_train_meta.json").write_text(json.dumps({"r": 2, "lora_alpha": 6}))
    if adapter:
        facts = {"precision": "float32", "max_tokens": 4, "template_options": {}}
        RunRecord(method="grpo", experiment="", log=None, model="base", adapter=adapter, **facts).save(ACTOR / FILE)


def assert_exports(model, *flags):
    assert main(["export", "run", "--out", "out", *flags]) == 0
    exported = AutoModelForCausalLM.from_pretrained("out")
    torch.testing.assert_close(exported(TOKENS).logits, model(TOKENS).logits, rtol=0, atol=1e-4)
    assert not list(Path().glob(".orarl-*"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_precision_stays_unless_less_is_asked_for(dtype):
    save(model := make_model().to(dtype))
    assert (
        main(["export", "run", "--out", "same"]) == main(["export", "run", "--out", "half", "--dtype", "float16"]) == 0
    )
    same, half = (AutoModelForCausalLM.from_pretrained(folder) for folder in ("same", "half"))
    torch.testing.assert_close(same.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert half.dtype == torch.float16


@pytest.mark.parametrize("layers", ["all-linear", ["lm_head", "q_proj"], ["embed_tokens"], r".*\.1\..*v_proj"], ids=str)
def test_the_adapter_of_a_stock_run_is_merged_even_into_one_of_two_tied_layers(layers):
    model, _ = adapt(make_model(), target_modules=layers)
    save(model)
    assert_exports(model)


def test_an_adapter_on_16_bits_is_not_rounded_and_keeps_its_own_scale():
    model, options = adapt(make_model(), use_rslora=True)
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    save(model, adapter=options)
    assert_exports(model.float())


def test_an_adapter_alone_needs_its_base(refused):
    model, options = adapt(make_model())
    save(model, keep="lora_")
    assert "with orarl export --base" in refused("export", "run", "--out", "out")
    save_tiny_model(Path("base"))
    save(model, keep="lora_", adapter=options)
    assert_exports(model)


def test_a_run_that_saved_only_its_hf_model():
    model, _ = adapt(make_model())
    save(model, keep="nothing")
    (ACTOR / "model_world_size_1_rank_0.pt").unlink()
    weights = {name: value for name, value in model.state_dict().items() if "lm_head" not in name}
    save_file(weights, ACTOR / "huggingface/model.safetensors")
    assert_exports(model)


def test_what_cannot_be_exported_says_why_and_leaves_nothing(refused):
    assert "holds no checkpoint" in refused("export", "run", "--out", "out")
    save(make_model(), keep="layers")
    assert "such as lm_head.weight, which would be random" in refused("export", "run", "--out", "out")
    assert "is not an empty folder" in refused("export", "run", "--out", "run")
    (ACTOR / "model_world_size_1_rank_0.pt").write_bytes(b"torn")
    assert "verl's model merger cannot read" in refused("export", "run", "--out", "out")
    assert [path.name for path in Path().iterdir()] == ["run"]
