"""The shared prompt of one model, under either host: micro-batches of whole groups, and each one's inputs."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from orarl.models.passes.architectures import QWEN_VISION_FAMILIES
from orarl.models.passes.attention import BranchingAttention
from orarl.models.passes.micro_batches import Footprint, MicroBatcher, describe_cut_groups
from orarl.models.passes.packing import TokenRow, pack

logger = logging.getLogger(__name__)

_IMAGES = ("pixel_values", "image_grid_thw")
_VIDEOS = ("pixel_values_videos", "video_grid_thw")


class Limit(NamedTuple):
    """The user's limit on a micro-batch."""

    key: str
    value: int
    as_tokens: Callable[[int], int] | None = None  # needed where the setting counts rows


class SharedPrompts:
    def __init__(self, model: Any, group: Any, device: Any) -> None:
        """Make this before the model's first pass. The ranks of `group` run their micro-batches in step."""
        self.attention, self._group, self._device = BranchingAttention(model), group, device
        self._warned: set[str] = set()  # the settings that a warning has named
        self.computed_tokens = 0  # in the latest batch on this rank

    def plan(
        self,
        rows: Sequence[TokenRow],
        limit: Limit,
        footprint: Footprint,
        update: Footprint | None = None,
        one_by_one: bool = False,
    ) -> list[list[int]]:
        """Return the row numbers of each micro-batch, of which every rank gets as many. See `MicroBatcher`."""
        budget = limit.value if limit.as_tokens is None else limit.as_tokens(limit.value)
        batcher = MicroBatcher(rows, budget, footprint, update)
        if batcher.loses_the_gain and not one_by_one and limit.key not in self._warned:
            self._warned.add(limit.key)
            logger.warning("orarl: %s", describe_cut_groups(batcher, limit.key, limit.as_tokens))
        count = torch.tensor(len(rows) if one_by_one else len(batcher.batches), device=self._device)
        dist.all_reduce(count, dist.ReduceOp.MAX, self._group)
        batches = batcher.spread(int(count))
        self.computed_tokens = sum(map(batcher.tokens, batches))
        return batches

    def lay_out(self, rows: Sequence[TokenRow], join_media: Callable[..., Any]) -> tuple[dict[str, Any], Tensor]:
        """Return the model's inputs for a micro-batch, and the positions in them that predict its responses."""
        packed = pack(rows)
        self.attention.branches = packed.branches  # The hosts' forward functions would not pass it on.
        inputs = {"input_ids": packed.input_ids, "attention_mask": None, "position_ids": packed.position_ids}
        return inputs | join_media(packed.media), packed.places


def pass_videos_as_images(inputs: dict[str, Any], config: Any) -> dict[str, Any]:
    """Return a model's inputs with its videos among its images, in the order of their placeholder tokens.

    For example, the tokens `video video text image` become `image image text image`, and the video's patches come
    first in `pixel_values`. A Qwen model's vision tower treats both kinds alike, so it is then called once. The
    position ids are already made.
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
