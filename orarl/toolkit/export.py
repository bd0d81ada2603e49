"""Turns a checkpoint into the model that it trained, in memory for `orarl eval` and in a folder for `orarl export`."""

import copy
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

from orarl.errors import OraRLError
from orarl.integrations.verl_plugin.checkpoints import CONFIGS, read_weights
from orarl.models.loading import choose_loader, load_whole, refuse_missing
from orarl.models.turns import read_generation_config
from orarl.training.run_record import FILE, RunRecord

_PEFT_PREFIX = "base_model.model."
_WEIGHT_FILES = ("*.safetensors", "*.safetensors.index.json", "*.bin", "*.bin.index.json")


def load_checkpoint(actor: Path, trust_remote_code: bool, base: str | None = None, **placing: Any) -> Any:
    """Return the actor, with its adapter if it has one. `placing` may set the `dtype`, else it stays as it was saved.

    `base` is the model that a checkpoint of an adapter alone belongs to.
    """
    from transformers import AutoConfig

    weights, record = read_weights(actor, trust_remote_code), RunRecord.load(actor / FILE)
    adapter = {name: weights.pop(name) for name in list(weights) if "lora_" in name}
    frozen = {name.removeprefix(_PEFT_PREFIX).replace(".base_layer", ""): value for name, value in weights.items()}
    dtypes = {value.dtype for value in (*frozen.values(), *adapter.values()) if value.is_floating_point()}
    options = {"dtype": dtypes.pop() if len(dtypes) == 1 else torch.float32, **placing}

    config = AutoConfig.from_pretrained(actor / CONFIGS, trust_remote_code=trust_remote_code)
    loader = choose_loader(config)
    if frozen:
        with torch.device("meta"):  # Only a model's own class takes weights that are in memory.
            kind = type(loader.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code))
        model = load_whole(kind, None, name=actor, config=config, state_dict=frozen, **options)
    elif base := base or (record.model if record else None):
        try:
            model = load_whole(loader, base, config=config, trust_remote_code=trust_remote_code, **options)
        except OSError as error:
            raise OraRLError(f"{actor} holds only an adapter for {base}. Name that with --base: {error}") from None
    else:
        raise OraRLError(f"{actor} holds only an adapter. Name the model that it belongs to with orarl export --base.")
    model.generation_config = read_generation_config(str(actor / CONFIGS)) or model.generation_config
    return _add_adapter(model, adapter, actor, record) if adapter else model


def _add_adapter(model: Any, weights: dict[str, torch.Tensor], actor: Path, record: RunRecord | None) -> Any:
    from peft import LoraConfig, get_peft_model

    if record is not None and record.adapter:
        config = LoraConfig(**record.adapter)
    elif (actor / "lora_adapter").is_dir():  # EasyR1 saves the adapter's config there.
        config = LoraConfig.from_pretrained(str(actor / "lora_adapter"))
    elif (path := actor / "lora_train_meta.json").exists():  # A stock run leaves only the rank and the scale.
        saved = json.loads(path.read_bytes())
        layers = sorted({name.removeprefix(_PEFT_PREFIX).partition(".lora_")[0] for name in weights})
        config = LoraConfig(r=saved["r"], lora_alpha=saved["lora_alpha"], target_modules=layers)
    else:
        raise OraRLError(f"{actor} has an adapter, but no {path.name} that gives its scale.")
    model = get_peft_model(model, config)
    missing, unexpected = model.load_state_dict(weights, strict=False)
    refuse_missing(actor, [name for name in missing if "lora_" in name], unexpected)
    if unexpected:
        raise OraRLError(f"{actor} has an adapter of another kind than its settings say, with {unexpected[0]}.")
    return model.eval()


def export(actor: Path, out: Path, dtype: str | None, base: str | None, trust_remote_code: bool) -> torch.dtype:
    """Write a folder for `from_pretrained`, and return its precision. The folder appears only once it is whole."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise OraRLError(f"{out} exists, and is not an empty folder. Remove it, or choose another --out.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".orarl-", dir=out.parent) as scratch:
            model = _merge_adapter(load_checkpoint(actor, trust_remote_code, base))
            if dtype is not None:
                model = model.to(getattr(torch, dtype))
            # The tokenizer, the processor and any code of the model are copied as the run saved them.
            draft = shutil.copytree(
                actor / CONFIGS, Path(scratch, "model"), ignore=shutil.ignore_patterns(*_WEIGHT_FILES)
            )
            model.save_pretrained(draft)
            draft.replace(out.resolve())
    except OSError as error:
        raise OraRLError(f"Cannot export {actor} to {out}: {error}") from None
    return model.dtype


def _merge_adapter(model: Any) -> Any:
    """Add the adapter to the weights, in float32: in 16 bits, most of its small changes would be rounded away."""
    if not hasattr(model, "peft_config"):
        return model
    model = model.float()
    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    embeddings, head = (getattr(layer, "base_layer", layer) for layer in layers)
    if head.weight is embeddings.weight and layers != [embeddings, head]:  # The adapter changes just one of the two.
        head.register_parameter("weight", torch.nn.Parameter(head.weight.detach().clone()))
        for config in (model.config, model.config.get_text_config()):
            config.update({"tie_word_embeddings": False})
    return model.merge_and_unload()
