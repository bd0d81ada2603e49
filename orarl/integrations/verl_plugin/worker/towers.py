"""One call of a Qwen model's vision tower for each micro-batch, whatever its rows hold.

A call of a sharded tower is a collective. verl makes one for a micro-batch's images, one for its videos, and a blank
one if it has neither. So a rank that had both kinds would call twice, and wait for ever for the others.
"""

from typing import Any

import torch
from torch import Tensor

_WITH_ONE_TOWER = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
_IMAGES, _VIDEOS = ("pixel_values", "image_grid_thw"), ("pixel_values_videos", "video_grid_thw")


def call_tower_once(engine: Any) -> None:
    """Call this after anything else has replaced the engine's inputs."""
    prepare = engine.prepare_model_inputs

    def prepare_and_join(micro_batch: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        inputs, output_args = prepare(micro_batch=micro_batch)
        return _join_media(inputs, engine.model_config.hf_config), output_args

    engine.prepare_model_inputs = prepare_and_join


def _join_media(inputs: dict[str, Any], config: Any) -> dict[str, Any]:
    """Pass videos for images where there are both. The tower treats them alike, and the positions are already made."""
    if config.model_type not in _WITH_ONE_TOWER or any(inputs.get(kind[0]) is None for kind in (_IMAGES, _VIDEOS)):
        return inputs
    tokens, per_token = inputs["input_ids"], config.vision_config.spatial_merge_size**2
    items: list[tuple[int, Tensor, Tensor]] = []  # the place of each one's first token, its patches and its grid
    for placeholder, (pixels, grids) in ((config.image_token_id, _IMAGES), (config.video_token_id, _VIDEOS)):
        patches, places = inputs[grids].prod(1).cpu(), (tokens.flatten() == placeholder).nonzero()[:, 0].cpu()
        if patches.sum() != per_token * len(places):
            raise ValueError(f"{len(places)} placeholder tokens stand for {pixels} of {patches.sum() // per_token}.")
        firsts = places[(patches.cumsum(0) - patches) // per_token].tolist()
        items += zip(firsts, inputs[pixels].split(patches.tolist()), inputs[grids].split(1), strict=True)
    _, *columns = zip(*sorted(items, key=lambda item: item[0]), strict=True)
    joined = {name: torch.cat(column) for name, column in zip(_IMAGES, columns, strict=True)}
    joined["input_ids"] = tokens.masked_fill(tokens == config.video_token_id, config.image_token_id)
    return {name: value for name, value in inputs.items() if name not in _VIDEOS} | joined
