"""A random Qwen3-VL and Qwen3.5 with their real processor, and drawn images and videos. Nothing is downloaded."""

import av
import numpy as np
import torch
from PIL import Image
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    Qwen2VLImageProcessor,
    Qwen3VLProcessor,
    Qwen3VLVideoProcessor,
)

from tests.architectures import slow_the_fading
from tests.chat_templates import read_template
from tests.tiny_model import make_tokenizer, make_vision_model

START, STOP, IMAGE, VIDEO = TOKENS = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"
TEMPLATE = (
    "{% for message in messages %}<turn>{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>{% endif %}"
)
PATCH = 16  # so 32 by 32 pixels are a token, as in the real model


def make_processor(kind="qwen3_vl"):
    """Qwen3.5 gets its real chat template, which opens a think block unless thinking is off."""
    tokenizer, template = make_tokenizer(), TEMPLATE
    tokenizer.add_special_tokens({"additional_special_tokens": list(TOKENS)})
    if kind == "qwen3_5":
        template = read_template("qwen3_5_think")
        tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
        tokenizer.add_tokens(["<|im_start|>", "<think>", "</think>"])
    tokenizer.chat_template = template
    sizes = {"patch_size": PATCH, "size": {"shortest_edge": 32 * 32, "longest_edge": 1 << 20}}
    return Qwen3VLProcessor(
        Qwen2VLImageProcessor(**sizes), tokenizer, Qwen3VLVideoProcessor(**sizes), chat_template=template
    )


def make_model(kind="qwen3_vl"):
    """The same weights on every call. They are large enough for a wrong picture or position to show."""
    tokenizer, small = make_processor(kind).tokenizer, make_vision_model().config
    scale, ids = {"initializer_range": 0.1}, {"pad_token_id": 0, "eos_token_id": tokenizer.eos_token_id}
    text = small.text_config.to_dict() | scale | ids | {"vocab_size": len(tokenizer)}
    vision = small.vision_config.to_dict() | scale | {"patch_size": PATCH}
    if kind == "qwen3_5":
        text |= {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"]}
        text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 1}
        text |= {"linear_num_value_heads": 2, "partial_rotary_factor": 1.0}
        del text["model_type"], vision["model_type"], vision["deepstack_visual_indexes"]
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    placeholders = dict(zip(names, tokenizer.convert_tokens_to_ids(list(TOKENS)), strict=True))
    config = AutoConfig.for_model(
        kind, text_config=text, vision_config=vision, tie_word_embeddings=True, **placeholders
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return slow_the_fading(AutoModelForImageTextToText.from_config(config).eval())


def save_model(folder, kind="qwen3_vl"):
    make_model(kind).save_pretrained(folder)
    make_processor(kind).save_pretrained(folder)
    return folder


def draw(width, height, seed):
    """Blocks of colour, which a video's compression keeps."""
    blocks = np.random.default_rng(seed).integers(0, 256, (height // 8 + 1, width // 8 + 1, 3), dtype=np.uint8)
    return np.ascontiguousarray(blocks.repeat(8, 0).repeat(8, 1)[:height, :width])


def write_image(path, width=64, height=64, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(draw(width, height, seed)).save(path)
    return path


def write_video(path, seconds=3, width=64, height=64, seed=0, fps=4, rotation=0, **options):
    """H.264. Frame n is `draw(width, height, (seed, n))`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream("libx264", rate=fps, width=width, height=height, options={"crf": "10"})
        if rotation:
            stream.set_display_rotation(rotation)
        for number in range(round(seconds * fps)):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(draw(width, height, (seed, number)), "rgb24")))
        container.mux(stream.encode())
    return path
