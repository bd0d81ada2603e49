"""What the driver reads of the student and the teacher before any weights load, and what it tells the workers."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from transformers import AutoConfig, GenerationConfig
from verl.utils.tokenizer import get_processor, get_tokenizer

from orarl.config import PREFIX
from orarl.errors import OraRLError
from orarl.models.turns import read_generation_config
from orarl.teachers.vocabulary import TokenMap


@dataclass(frozen=True)
class TeacherSpec:
    """Tells the workers which teacher to build."""

    path: str
    temperature: float
    offload: bool
    tokens: TokenMap


def describe_model(path: str, runs_code: bool, tokenizer: Any, processor: Any) -> Any:
    """Return the model's tokenizer and configs in the shape that verl gives them, which the shared checks read."""
    config = AutoConfig.from_pretrained(path, trust_remote_code=runs_code)
    generation = read_generation_config(path) or GenerationConfig.from_model_config(config)
    return SimpleNamespace(tokenizer=tokenizer, processor=processor, hf_config=config, generation_config=generation)


def describe_teacher(path: str, runs_code: bool) -> Any:
    try:
        readers = (read(path, trust_remote_code=runs_code) for read in (get_tokenizer, get_processor))
        return describe_model(path, runs_code, *readers)
    except Exception as error:  # transformers and the hub each have their own
        raise OraRLError(f"Cannot read a model and its tokenizer from {PREFIX}.teacher.path={path}: {error}") from error
