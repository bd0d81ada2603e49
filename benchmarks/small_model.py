"""A random Llama or Qwen3.5 with one token for each word, which needs no download."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

# Its last layer is a quarter of its weights, as in SmolLM2-135M and Qwen3-0.6B.
SIZES = {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
SPECIAL = ["<pad>", "<end>", "<turn>"]
QWEN_TOKENS = ["\n", "<|im_end|>"]  # verl refuses a Qwen model whose tokenizer lacks these.
_TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}{{ '<turn>' if add_generation_prompt }}"


def make_tokenizer(words: Sequence[str]) -> Any:
    from tokenizers import Tokenizer, models, pre_tokenizers

    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate([*SPECIAL, *words])}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<end>", chat_template=_TEMPLATE
    )


def make_model(sizes: Mapping[str, int], seed: int = 0) -> Any:
    torch.manual_seed(seed)
    ids = {"bos_token_id": None, "pad_token_id": 0, "eos_token_id": 1}
    return LlamaForCausalLM(LlamaConfig(**sizes, **ids, tie_word_embeddings=True))


def make_hybrid_model(sizes: Mapping[str, int]) -> Any:
    """Return a Qwen3.5 with the real pattern of three gated delta layers to one of attention, and their real heads."""
    torch.manual_seed(0)
    text = {**sizes, "linear_num_key_heads": 2, "linear_num_value_heads": 4, "pad_token_id": 0, "eos_token_id": 1}
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    tower["out_hidden_size"] = sizes["hidden_size"]
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=tower, tie_word_embeddings=True)
    return AutoModelForImageTextToText.from_config(config)
