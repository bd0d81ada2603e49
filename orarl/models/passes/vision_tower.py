"""One call of a Qwen model's vision tower for a micro-batch that holds both images and videos."""

from typing import Any

import torch
from torch import Tensor

from orarl.models.passes.architectures import QWEN_VISION_FAMILIES

_IMAGES = ("pixel_values", "image_grid_thw")
_VIDEOS = ("pixel_values_videos", "video_grid_thw")


def pass_videos_as_images(inputs: dict[str, Any], config: Any) -> dict[str, Any]:
    """Return a model's inputs with its videos among its images, in the order of their placeholder tokens.

    For example, the tokens `video video text image` become `image image text image`, and the video's patches come
    first in `pixel_values`. The tower treats both kinds alike, and the position ids are already made.
    """
    has_one_tower = any(config.model_type in family for family in QWEN_VISION_FAMILIES)
    if not has_one_tower or any(inputs.get(pixels) is None for pixels, _ in (_IMAGES, _VIDEOS)):
        return inputs
    tokens = inputs["input_ids"]
    per_token = config.vision_config.spatial_merge_size**2
    items: list[tuple[int, Tensor, Tensor]] = []  # the place of each item's first token, its patches and its grid
    for placeholder, (pixels, grids) in ((config.image_token_id, _IMAGES), (config.video_token_id, _VIDEOS)):
        patches = inputs[grids].prod(1).cpu()
        places = (tokens.flatten() == placeholder).nonzero()[:, 0].cpu()
        if patches.sum() != per_token * len(places):
            raise ValueError(f"{len(places)} placeholder tokens stand for {pixels} of {patches.sum() // per_token}.")
        firsts = places[(patches.cumsum(0) - patches) // per_token].tolist()
        items += zip(firsts, inputs[pixels].split(patches.tolist()), inputs[grids].split(1), strict=True)
    _, *columns = zip(*sorted(items, key=lambda item: item[0]), strict=True)
    joined = {name: torch.cat(column) for name, column in zip(_IMAGES, columns, strict=True)}
    joined["input_ids"] = tokens.masked_fill(tokens == config.video_token_id, config.image_token_id)
    return {name: value for name, value in inputs.items() if name not in _VIDEOS} | joined
