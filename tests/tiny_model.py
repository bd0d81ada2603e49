"""A random two-layer Llama with one token per character, which needs no download."""

import string

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Qwen3VLConfig,
    Qwen3VLForConditionalGeneration,
)

SPECIAL = ["<pad>", "<end>", "<turn>", "<unk>"]
END, IMAGE = SPECIAL.index("<end>"), SPECIAL.index("<unk>")
TEMPLATE = (
    "{% for message in messages %}<turn>{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>{% endif %}"
)


def make_tokenizer(characters=string.printable[:-3], end="<end>"):
    vocabulary = {token: number for number, token in enumerate([*SPECIAL, *characters])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token=end, unk_token="<unk>", chat_template=TEMPLATE
    )


def make_model():
    """The same weights on every call."""
    config = LlamaConfig(
        vocab_size=len(make_tokenizer()),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,
        tie_word_embeddings=True,
        bos_token_id=None,
        pad_token_id=SPECIAL.index("<pad>"),  # verl sets it too, and its embedding then gets no gradient
        eos_token_id=END,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return LlamaForCausalLM(config).eval()


def make_vision_model():
    """A Qwen3-VL of the same size, in which an image of 8 by 8 pixels is one IMAGE token."""
    text = {name: getattr(make_model().config, name) for name in ("vocab_size", "hidden_size", "intermediate_size")}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"patch_size": 4, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
    config = Qwen3VLConfig(text_config=text, vision_config=vision, image_token_id=IMAGE, tie_word_embeddings=True)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return Qwen3VLForConditionalGeneration(config).eval()


def make_teacher(kind="llama", **changes):
    """Wider and deeper than the student, with a last layer of its own."""
    sizes = {"vocab_size": len(make_tokenizer()), "hidden_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 12}
    ids = {"bos_token_id": None, "pad_token_id": 0, "eos_token_id": END}
    config = AutoConfig.for_model(
        kind, **sizes | ids | {"initializer_range": 0.3, "tie_word_embeddings": False} | changes
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        return AutoModelForCausalLM.from_config(config).eval()


def save_tiny_model(folder, model=None, tokenizer=None):
    (model or make_model()).save_pretrained(folder)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return folder


def response_logits(model, prompt, response):
    """One row on its own, with no padding and no cache: the reference for every batched path."""
    return model(torch.tensor([[*prompt, *response]])).logits[0, len(prompt) - 1 : -1]


def response_log_probs(model, prompt, response, temperature=1.0):
    logits = response_logits(model, prompt, response)
    return (logits / temperature).log_softmax(-1)[range(len(response)), list(response)]
