"""A request's images and videos as the model's inputs, made once for all the requests that share them.

The prompt's placeholders are treated as by verl's vLLM server, so that a prompt which would go wrong there does here.
"""

import hashlib
import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from verl.utils.tokenizer import build_multimodal_processor_inputs, get_processor_token_id
from verl.workers.rollout.utils import qwen2_5_vl_dedup_image_tokens

from orarl.errors import OraRLError
from orarl.models.cpu.contexts import Media
from orarl.models.video_tokens import has_timestamps, placeholder

_GRIDS = ("image_grid_thw", "video_grid_thw")
_INPUTS = ("pixel_values", "pixel_values_videos", *_GRIDS)


@dataclass(frozen=True, eq=False)
class SeenMedia(Media):
    prompt: tuple[int, ...]  # with a token for each patch


class MediaReader:
    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self._in_use: weakref.WeakValueDictionary[int, SeenMedia] = weakref.WeakValueDictionary()

    def read(self, prompt: Sequence[int], images: Any, videos: Any, options: Any) -> SeenMedia | None:
        """Return the prompt's media, or None if it has none. qwen-vl-utils has decoded `images` and `videos`."""
        if not (images or videos):
            return None
        if not hasattr(self._processor, "get_rope_index"):
            raise OraRLError("The CPU rollout reads images and videos only for models like Qwen-VL. Use a GPU.")
        content = hashlib.blake2b(np.array(prompt).tobytes(), digest_size=8)
        for item in (*(images or ()), *(video[0] if isinstance(video, tuple) else video for video in videos or ())):
            content.update(np.ascontiguousarray(item).data)
        digest = int.from_bytes(content.digest(), "big")
        if (media := self._in_use.get(digest)) is None:
            media = self._in_use[digest] = self._process(digest, prompt, images or None, videos or None, options)
        return media

    def _process(self, digest: int, prompt: Sequence[int], images: Any, videos: Any, options: Any) -> SeenMedia:
        """Run the processor, and compute the same position ids that verl gives the trainer."""
        processor, tokenizer = self._processor, self._processor.tokenizer
        pads = [processor.image_token] * len(images or ()) + [processor.video_token] * len(videos or ())
        made = build_multimodal_processor_inputs(
            processor, text=[tokenizer.eos_token.join(pads)], images=images, videos=videos, mm_processor_kwargs=options
        )
        parts = itertools.groupby(made["input_ids"][0].tolist(), lambda token: token == tokenizer.eos_token_id)
        items = [list(item) for is_between, item in parts if not is_between]
        count = len(images or ())
        tokens = torch.tensor([self._expand(prompt, items[:count], items[count:])])
        arguments = {name: made.get(name) for name in _GRIDS}
        if "mm_token_type_ids" in made:
            is_image, is_video = (tokens == get_processor_token_id(processor, kind) for kind in ("image", "video"))
            arguments["mm_token_type_ids"] = is_image + 2 * is_video  # Text is 0, an image 1 and a video 2.
        positions, _ = processor.get_rope_index(input_ids=tokens, attention_mask=torch.ones_like(tokens), **arguments)
        inputs = {name: made[name] for name in _INPUTS if name in made}
        return SeenMedia(digest, inputs, positions[:, 0], tuple(tokens[0].tolist()))

    def _expand(self, prompt: Sequence[int], images: list[list[int]], videos: list[list[int]]) -> list[int]:
        """Join neighbouring pads as verl does. Then put each item's tokens in the place of the next placeholder."""
        processor, start = self._processor, 0
        video = placeholder(processor) if has_timestamps(processor) else [processor.video_token_id]
        joined, tokens = list(qwen2_5_vl_dedup_image_tokens(list(prompt), processor)), []
        while start < len(joined):
            for target, items in (([processor.image_token_id], images), (video, videos)):
                if joined[start : start + len(target)] == target:
                    if not items:
                        raise OraRLError(
                            "The prompt has more placeholders than images and videos, so vLLM would sample from a "
                            "corrupted prompt. Stock verl sends one for each frame of a Qwen3-VL or Qwen3.5 video. Add "
                            "the preset `fast`, with which the plugin mends that under any estimator."
                        )
                    tokens += items.pop(0)
                    start += len(target)
                    break
            else:
                tokens.append(joined[start])
                start += 1
        return tokens
