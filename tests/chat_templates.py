"""Tiny tokenizers with the chat templates and the special tokens of real models. TRL's wheel supplies the templates."""

import re
import string
from typing import NamedTuple

import pytest
from transformers import GenerationConfig

from tests.conftest import ROOT
from tests.tiny_model import make_tokenizer

FOLDER = ROOT / ".venv/chat-templates/trl/chat_templates"  # scripts/setup.sh puts them there.
_SPECIAL = re.compile(r"<\|[^<>|]+\|>|<\uff5c[^<>]+\uff5c>|<(?:start|end)_of_turn>|<eos>")
END_OF_SENTENCE = "<\uff5cend\u2581of\u2581sentence\uff5c>"


class Family(NamedTuple):
    file: str
    stops: tuple[str, ...]  # as in the model's generation config, with the tokenizer's `eos_token` first


QWEN = "<|im_end|>", "<|endoftext|>"
GLM = "<|endoftext|>", "<|user|>", "<|observation|>"
FAMILIES = {
    "Qwen2.5": Family("qwen2_5", QWEN),
    "Qwen3": Family("qwen3", QWEN),
    "Qwen3-Base": Family("qwen3", ("<|endoftext|>",)),
    "Qwen3-Instruct-2507": Family("qwen3_instruct_2507_v2", QWEN),
    "Qwen3-Thinking-2507": Family("qwen3_thinking_2507", QWEN),
    "Qwen3.5": Family("qwen3_5_think", QWEN),
    "Qwen3.5-2B": Family("qwen3_5_nothink", QWEN),
    "R1-Distill": Family("deepseek_r1_distill", (END_OF_SENTENCE,)),
    "GLM-4.5": Family("glm4moe", GLM),
    "GLM-4.7": Family("glm4_7", GLM),
    "Gemma 3": Family("gemma3", ("<eos>", "<end_of_turn>")),
    "Llama 3.1": Family("llama3_1", ("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>")),
    "gpt-oss": Family("gptoss", ("<|return|>", "<|endoftext|>", "<|call|>")),
}


def read_template(file):
    if not FOLDER.exists():
        pytest.skip("needs the chat templates that scripts/setup.sh installs")
    return (FOLDER / f"{file}.jinja").read_text(encoding="utf-8")


def make_family(name):
    """Return the tokenizer and the generation config. As in the real ones, the think tags are no special tokens."""
    family, tokenizer = FAMILIES[name], make_tokenizer(string.printable)
    tokenizer.chat_template = read_template(family.file)
    markers = sorted({*_SPECIAL.findall(tokenizer.chat_template), *family.stops})
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": family.stops[0], "extra_special_tokens": markers})
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer, GenerationConfig(eos_token_id=tokenizer.convert_tokens_to_ids(list(family.stops)))
