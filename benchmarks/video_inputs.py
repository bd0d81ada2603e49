"""Writes the clips and the starting model of the video benchmark. Each clip turns red for some of its seconds."""

import json
import random
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
import pandas
import torch
from small_model import QWEN_TOKENS
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
    Qwen2VLImageProcessor,
    Qwen3VLProcessor,
    Qwen3VLVideoProcessor,
)

from orarl.cli.main import main
from orarl.models.media import decode_media
from orarl.samples.host_layouts import Keys, as_messages

SECONDS, FPS, SIDE, PATCH = 6, 2, 64, 16  # Each second is then four tokens, after its timestamp.
PARTS = {"train": 256, "validation": 64, "test": 128, "warm_up": 64}
_WARM_UP_STEPS = 40
_VISION = {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
_VISION |= {"image": "<|image_pad|>", "video": "<|video_pad|>"}
_TEMPLATE = (
    "{% for part in messages[0].content %}{% if part.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>"
    "{% endif %}{% endfor %}<turn>"
)  # The question is always the same, so the template leaves it out.


def write_inputs(folder: Path) -> None:
    """Write the parts' Parquet files and the folder `model`, unless they are there."""
    if (folder / "model").exists():
        return
    rng = random.Random(0)
    for part, size in PARTS.items():
        (folder / part).mkdir(parents=True, exist_ok=True)
        records = [_write_clip(folder / part / f"{number}.mp4", rng) for number in range(size)]
        (listing := folder / f"{part}.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in records))
        sizes = "--fps", str(FPS), "--frame-pixels", str(SIDE**2)
        assert main(["data", "prepare", str(listing), *sizes, "--out", str(folder / f"{part}.parquet")]) == 0
    processor, draft = make_processor(), folder / "draft"
    _teach_the_format(make_model(processor.tokenizer), processor, folder).save_pretrained(draft)
    processor.save_pretrained(draft)
    shutil.move(draft, folder / "model")


def _draw_span(rng: random.Random) -> list[int]:
    return sorted(rng.sample(range(SECONDS + 1), 2))


def _write_clip(path: Path, rng: random.Random) -> dict[str, Any]:
    """Every second has a colour of its own and noise, so no two clips are alike."""
    start, end = _draw_span(rng)
    noise = np.random.default_rng(rng.getrandbits(32))
    with av.open(str(path), "w") as container:
        stream: Any = container.add_stream("libx264", rate=FPS, width=SIDE, height=SIDE)
        for second in range(SECONDS):
            ranges = [(190, 235), (20, 70), (20, 70)] if start <= second < end else [(20, 110), (20, 235), (20, 235)]
            colour = np.array([rng.randint(*bounds) for bounds in ranges])
            for _ in range(FPS):
                pixels = (colour + noise.integers(-20, 20, (SIDE, SIDE, 3))).astype(np.uint8)
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return {"task": "temporal_grounding", "video": str(path), "question": "The picture is red.", "answer": [start, end]}


def make_processor() -> Any:
    special = ["<pad>", "<end>", "<turn>", *_VISION.values()]
    times = [f"<{second + 0.25:.1f} seconds>" for second in range(SECONDS)]
    words = [*special, "<answer>", "</answer>", "to", *map(str, range(SECONDS + 1)), *times]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"<[^<>]+>|\w+"), "removed", invert=True)
    backend.add_special_tokens(special)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<end>", chat_template=_TEMPLATE
    )
    tokenizer.add_tokens(QWEN_TOKENS)
    sizes = {"patch_size": PATCH, "size": {"shortest_edge": SIDE**2, "longest_edge": 1 << 20}}
    return Qwen3VLProcessor(
        Qwen2VLImageProcessor(**sizes), tokenizer, Qwen3VLVideoProcessor(**sizes), chat_template=_TEMPLATE
    )


def make_model(tokenizer: Any) -> Any:
    """Return a random Qwen3.5 with one layer of each kind, and a vision tower of one layer."""
    text: dict[str, Any] = {"vocab_size": len(tokenizer), "hidden_size": 64, "intermediate_size": 128}
    text |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 16, "pad_token_id": 0, "eos_token_id": 1}
    text |= {f"linear_num_{kind}_heads": 2 for kind in ("key", "value")}
    text |= {f"linear_{kind}_head_dim": 16 for kind in ("key", "value")}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    text["rope_parameters"]["partial_rotary_factor"] = 1.0
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    tower |= {"patch_size": PATCH, "num_position_embeddings": 4}
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in _VISION.items()}
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=tower, tie_word_embeddings=True, **ids)
    return AutoModelForImageTextToText.from_config(config)


def _read_clips(path: Path, processor: Any) -> Iterator[dict[str, torch.Tensor]]:
    """Yield the model's inputs for each prompt of a prepared file."""
    for sample in json.loads(pandas.read_parquet(path).to_json(orient="records")):
        messages = as_messages(sample, Keys())
        [(frames, metadata)] = decode_media(messages, PATCH, str(path))[1]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        options = {"video_metadata": [metadata], "do_sample_frames": False, "return_tensors": "pt"}
        yield processor(text=[text], videos=[frames], **options)


def _answer_loss(model: Any, tokenizer: Any, clips: list[Any], spans: list[list[int]]) -> Any:
    inputs = {name: torch.cat([clip[name] for clip in clips]) for name in clips[0] if name != "attention_mask"}
    answers = torch.tensor([tokenizer.encode(f"<answer>{start} to {end}</answer><end>") for start, end in spans])
    labels = torch.cat([torch.full_like(inputs["input_ids"], -100), answers], 1)
    for name, more in (("input_ids", answers), ("mm_token_type_ids", 0 * answers)):
        inputs[name] = torch.cat([inputs[name], more], 1)
    return model(**inputs, labels=labels, use_cache=False).loss


def _teach_the_format(model: Any, processor: Any, folder: Path) -> Any:
    """Train on spans that are drawn anew, and so have nothing to do with the clips."""
    clips, rng = list(_read_clips(folder / "warm_up.parquet", processor)), random.Random(1)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(_WARM_UP_STEPS):
        optimizer.zero_grad()
        chosen = rng.sample(clips, 16)
        _answer_loss(model, processor.tokenizer, chosen, [_draw_span(rng) for _ in chosen]).backward()
        optimizer.step()
    return model
