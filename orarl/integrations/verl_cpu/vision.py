"""A request's images and videos as the model's inputs, made once for all the requests that share them."""

import hashlib
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from verl.utils.tokenizer import build_multimodal_processor_inputs, get_processor_token_id

from orarl.errors import OraRLError
from orarl.models.cpu.contexts import Media

_GRIDS = ("image_grid_thw", "video_grid_thw")
_INPUTS = ("pixel_values", "pixel_values_videos", *_GRIDS)


class MediaReader:
    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self._in_use: weakref.WeakValueDictionary[int, Media] = weakref.WeakValueDictionary()

    def read(self, prompt: Sequence[int], images: Any, videos: Any, options: Any) -> Media | None:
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

    def _process(self, digest: int, prompt: Sequence[int], images: Any, videos: Any, options: Any) -> Media:
        """Run the processor, and compute the same position ids that verl gives the trainer."""
        processor = self._processor
        tokens = torch.tensor([prompt])
        made = build_multimodal_processor_inputs(
            processor, text=[""], images=images, videos=videos, mm_processor_kwargs=options
        )
        arguments = {name: made.get(name) for name in _GRIDS}
        if "mm_token_type_ids" in made:
            is_image, is_video = (tokens == get_processor_token_id(processor, kind) for kind in ("image", "video"))
            arguments["mm_token_type_ids"] = is_image + 2 * is_video  # Text is 0, an image 1 and a video 2.
        positions, _ = processor.get_rope_index(input_ids=tokens, attention_mask=torch.ones_like(tokens), **arguments)
        return Media(digest, {name: made[name] for name in _INPUTS if name in made}, positions[:, 0])
