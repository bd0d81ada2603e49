"""Reads the teacher's config, and loads its weights before they are sharded."""

from typing import Any

from omegaconf import DictConfig, OmegaConf
from transformers import AutoModelForCausalLM
from verl.utils.fsdp_utils import get_init_weight_context_manager
from verl.utils.model import get_hf_auto_model_class
from verl.utils.torch_dtypes import PrecisionType
from verl.workers.config import HFModelConfig

from orarl.config import PREFIX
from orarl.errors import OraRLError
from orarl.integrations.verl_plugin.worker.isolation import patch_one_model
from orarl.models.passes.architectures import ATTENTION_ONLY_TEXT_TYPES


def read_teacher_config(path: str, student: DictConfig) -> HFModelConfig:
    """Read the teacher's tokenizer and configs, with the student's settings for attention and for remote code."""
    overrides: Any = OmegaConf.to_container(student.override_config, resolve=True)
    if path != student.path:  # a model that teaches itself keeps all overrides
        overrides = {key: value for key, value in overrides.items() if key == "attn_implementation"}
    try:
        config = HFModelConfig(
            path=path, use_shm=student.use_shm, trust_remote_code=student.trust_remote_code, override_config=overrides
        )
    except Exception as error:  # verl, transformers and the hub each raise their own kinds
        raise OraRLError(f"Cannot read a model and its tokenizer from {PREFIX}.teacher.path={path}: {error}") from error
    if not _auto_class(config).__name__.endswith(("CausalLM", "ImageTextToText", "Vision2Seq")):
        raise OraRLError(f"{PREFIX}.teacher.path={path} is a {config.architectures[0]}, not a causal language model.")
    return config


def packs_rows(teacher: HFModelConfig, student: HFModelConfig) -> bool:
    """Return whether to pack the teacher's rows: only if the student's are, and if packing keeps them apart."""
    return bool(
        student.use_remove_padding
        and teacher.hf_config.model_type in (*ATTENTION_ONLY_TEXT_TYPES, student.hf_config.model_type)
    )


def load_frozen(engine: Any) -> Any:
    """Load the weights. The engine's own loader would also round the rotary frequencies to their precision."""
    config, dtype = engine.model_config, PrecisionType.to_dtype(engine.engine_config.model_dtype)
    on_first_rank_only = not config.hf_config.tie_word_embeddings
    with get_init_weight_context_manager(use_meta_tensor=on_first_rank_only, mesh=engine.device_mesh)():
        model = _auto_class(config).from_pretrained(
            config.local_path, dtype=dtype, config=config.hf_config, trust_remote_code=config.trust_remote_code
        )
    for weight in model.requires_grad_(False).parameters():
        weight.data = weight.data.to(dtype)  # FSDP wants one precision
    if hasattr(model.config.get_text_config(), "num_key_value_heads"):  # verl's patches fail on other models
        patch_one_model(model, use_remove_padding=engine.use_remove_padding)
    return model


def _auto_class(config: HFModelConfig) -> Any:
    """verl knows causal models by their usual suffix, which GPT-2 predates."""
    is_old_name = config.architectures[0].endswith("LMHeadModel")
    return AutoModelForCausalLM if is_old_name else get_hf_auto_model_class(config.hf_config)
