"""A random two-layer Qwen3-VL with its real processor, and drawn images and videos. Nothing is downloaded."""

import av
import numpy as np
import torch
from PIL import Image
from transformers import (
    Qwen2VLImageProcessor,
    Qwen3VLConfig,
    Qwen3VLForConditionalGeneration,
    Qwen3VLProcessor,
    Qwen3VLVideoProcessor,
)

from tests.tiny_model import END, make_tokenizer, make_vision_model

START, STOP, IMAGE, VIDEO = TOKENS = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"
TEMPLATE = (
    "{% for message in messages %}<turn>{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>{% endif %}"
)
PATCH = 16  # so 32 by 32 pixels are a token, as in the real model


def make_processor():
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": list(TOKENS)})
    tokenizer.chat_template = TEMPLATE
    sizes = {"patch_size": PATCH, "size": {"shortest_edge": 32 * 32, "longest_edge": 1 << 20}}
    return Qwen3VLProcessor(
        Qwen2VLImageProcessor(**sizes), tokenizer, Qwen3VLVideoProcessor(**sizes), chat_template=TEMPLATE
    )


def make_model():
    """The same weights on every call. They are large enough for a wrong picture or position to show."""
    tokenizer, small = make_processor().tokenizer, make_vision_model().config
    scale = {"initializer_range": 0.1}
    text = small.text_config.to_dict() | scale | {"vocab_size": len(tokenizer), "pad_token_id": 0, "eos_token_id": END}
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    config = Qwen3VLConfig(
        text_config=text,
        vision_config=small.vision_config.to_dict() | scale | {"patch_size": PATCH},
        tie_word_embeddings=True,
        **dict(zip(names, tokenizer.convert_tokens_to_ids(list(TOKENS)), strict=True)),
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return Qwen3VLForConditionalGeneration(config).eval()


def save_model(folder):
    make_model().save_pretrained(folder)
    make_processor().save_pretrained(folder)
    return folder


def draw(width, height, seed):
    """Blocks of colour, which a video's compression keeps."""
    blocks = np.random.default_rng(seed).integers(0, 256, (height // 8 + 1, width // 8 + 1, 3), dtype=np.uint8)
    return np.ascontiguousarray(blocks.repeat(8, 0).repeat(8, 1)[:height, :width])


def write_image(path, width=64, height=64, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(draw(width, height, seed)).save(path)
    return path


def write_video(path, seconds=3, width=64, height=64, seed=0, fps=4, **options):
    """H.264. Frame n is `draw(width, height, (seed, n))`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream("libx264", rate=fps, width=width, height=height, options={"crf": "10"})
        for number in range(round(seconds * fps)):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(draw(width, height, (seed, number)), "rgb24")))
        container.mux(stream.encode())
    return path
