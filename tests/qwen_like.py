"""A tokenizer, a chat template and processors that work as Qwen's do, and need no download."""

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>"
    "{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
FAMILIES = {  # by model type: the start of the names of its model, processor and video processor, and its patch size
    "qwen3_5": ("Qwen3_5", "Qwen3VL", "Qwen3VL", 16),
    "qwen3_vl": ("Qwen3VL", "Qwen3VL", "Qwen3VL", 16),
    "qwen2_5_vl": ("Qwen2_5_VL", "Qwen2_5_VL", "Qwen2VL", 14),
}


def make_tokenizer(size=320):
    """A token for each byte. Like Qwen's own, it joins `<` to a space or a colon before it. The rest is filling."""
    merges, special = [("Ġ", "<"), (":", "<")], ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *VISION_TOKENS.values()]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    pieces += [f"Ġw{number}" for number in range(size - len(pieces) - len(special))]
    backend = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=TEMPLATE
    )


def make_processor(kind, tokenizer):
    _, processor, of_videos, patch = FAMILIES[kind]
    sizes = {"patch_size": patch, "size": {"shortest_edge": 4 * patch**2, "longest_edge": 1 << 23}}
    videos = getattr(transformers, f"{of_videos}VideoProcessor")(**sizes)
    images = transformers.Qwen2VLImageProcessor(**sizes)
    return getattr(transformers, f"{processor}Processor")(images, tokenizer, videos, chat_template=TEMPLATE)


def make_config(kind, tokenizer, **settings):
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in VISION_TOKENS.items()}
    architectures = [f"{FAMILIES[kind][0]}ForConditionalGeneration"]
    return transformers.AutoConfig.for_model(kind, architectures=architectures, **ids, **settings)
