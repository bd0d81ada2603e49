"""A video's tokens in a prompt of Qwen3-VL or Qwen3.5, which put a timestamp before every frame.

    the trainer's prompt   text <0.2 seconds> [ v v v ] <1.2 seconds> [ v v v ] text
    what vLLM must get     text [ v ] text

vLLM replaces each `[ v ]` with a whole video. verl only joins neighbouring pads, and so leaves one for each frame.
transformers 5.10 keeps a further pair of tags around the video, which both forms then have.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from orarl.errors import OraRLError

_OPENING = "<"  # of a timestamp, which has no other


def has_timestamps(processor: Any) -> bool:
    return type(processor).__name__ == "Qwen3VLProcessor"


def placeholder(processor: Any) -> list[int]:
    return [processor.vision_start_token_id, processor.video_token_id, processor.vision_end_token_id]


def separate_timestamps(prompt: Sequence[int], processor: Any) -> list[int]:
    """Cut apart a token that joins a timestamp to the text before it, such as ` <`. vLLM never makes one."""
    tokenizer, tokens = processor.tokenizer, list(prompt)
    for first, _ in reversed(_find_frames(prompt, processor)):
        if text := tokenizer.convert_ids_to_tokens(tokens[first]).removesuffix(_OPENING):
            before = [token.id for token in tokenizer.backend_tokenizer.model.tokenize(text)]
            tokens[first : first + 1] = *before, tokenizer.convert_tokens_to_ids(_OPENING)
    return tokens


def collapse_videos(prompt: Sequence[int], videos: Sequence[Any], processor: Any) -> list[int]:
    """Return the prompt with one placeholder for each video. `videos` holds each one's frames and their metadata."""
    frames, tokens = _find_frames(prompt, processor), list(prompt)
    counts = [math.ceil(len(video) / processor.video_processor.temporal_patch_size) for video, _ in videos]
    if sum(counts) != len(frames):
        raise OraRLError(
            f"The prompt has {len(frames)} timestamps, but its videos need {sum(counts)}, so the sampler cannot be "
            "given the same frames. Choose frames in the video's entry, and not in data.mm_processor_kwargs."
        )
    for count in reversed(counts):
        tokens[frames[-count][0] : frames[-1][1]] = placeholder(processor)
        del frames[-count:]
    return tokens


def _find_frames(prompt: Sequence[int], processor: Any) -> list[tuple[int, int]]:
    """Return the bounds of each frame, from the first token of its timestamp to after its closing tag."""
    is_pad = np.asarray(prompt) == processor.video_token_id
    edges = np.flatnonzero(np.diff(is_pad, prepend=False, append=False)).reshape(-1, 2)
    frames = []
    for first_pad, after_pads in edges.tolist():
        first = first_pad - 1
        while first and not processor.tokenizer.convert_ids_to_tokens(prompt[first]).endswith(_OPENING):
            first -= 1
        frames.append((first, after_pads + 1))
    return frames
