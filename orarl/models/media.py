"""Decodes the images and videos in a chat's messages, scaled and sampled as in training under verl.

Videos are read with PyAV, which brings its own FFmpeg and loads beside any build of torch.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orarl.errors import OraRLError, import_extra
from orarl.samples.media import CLIP_MARK

Messages = Sequence[Mapping[str, Any]]


def read_video(entry: dict[str, Any]) -> tuple[Tensor, dict[str, Any], float]:
    """Return the frames that qwen-vl-utils would pick, (frames, channels, height, width), their metadata and rate."""
    from qwen_vl_utils.vision_process import calculate_video_frame_range, smart_nframes

    av = import_extra("av", "media", "Reading videos")
    path = entry["video"].removeprefix("file://")
    with av.open(path) as container:
        fps = float(container.streams.video[0].average_rate or container.streams.video[0].guessed_rate)
        total = sum(packet.size > 0 and not packet.is_discard for packet in container.demux(video=0))
    first, last, total = calculate_video_frame_range(entry, total, fps)
    numbers = torch.linspace(first, last, smart_nframes(entry, total, fps)).round().long().tolist()
    with av.open(path) as container:
        decoded = zip(range(last + 1), container.decode(video=0), strict=False)
        frames = {number: _show_upright(frame) for number, frame in decoded if number in numbers}
    if last not in frames:
        raise ValueError(f"{path} ends before its frame {last}.")
    video = torch.from_numpy(np.stack([frames[number] for number in numbers])).permute(0, 3, 1, 2)
    metadata = {"fps": fps, "frames_indices": numbers, "total_num_frames": total, "video_backend": "pyav"}
    return video, metadata, len(numbers) / total * fps


def _show_upright(frame: Any) -> np.ndarray:
    """A phone stores its frames as its sensor saw them, with a tag that says how far to turn them."""
    return np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))


def count_from_first_frame(fetched: Any) -> None:
    """Renumber the frames in a result of qwen-vl-utils' `fetch_video`, in which tuples may hold the metadata."""
    for part in fetched if isinstance(fetched, tuple) else ():
        if isinstance(part, dict):
            first = int(part["frames_indices"][0])
            part["frames_indices"] = [int(number) - first for number in part["frames_indices"]]
        else:
            count_from_first_frame(part)


def prefer_pyav(vision_process: Any) -> None:
    """Put our reader in the place of the fallback reader, and select it unless the user has chosen another."""
    vision_process.VIDEO_READER_BACKENDS["torchvision"] = read_video
    vision_process.FORCE_QWENVL_VIDEO_READER = vision_process.FORCE_QWENVL_VIDEO_READER or "torchvision"


def has_media(messages: Messages) -> bool:
    contents = (message["content"] or "" for message in messages)
    parts = (part for content in contents if not isinstance(content, str) for part in content)
    return any(part.get("type", "text") != "text" for part in parts)


def decode_media(messages: Messages, patch_size: int, where: str) -> tuple[list[Any], list[Any]]:
    """Return the images, and each video's frames and metadata."""
    vision = import_extra("qwen_vl_utils.vision_process", "media", "Reading images and videos")
    prefer_pyav(vision)
    try:
        images, videos = vision.process_vision_info(list(messages), False, True, patch_size)
    except Exception as error:  # decoders raise many kinds
        raise OraRLError(
            f"{where}: its media cannot be read: {error!r}. `orarl data check` lists all such rows."
        ) from error
    entries = (part for part in vision.extract_vision_info(list(messages)) if "video" in part)
    for entry, video in zip(entries, videos or (), strict=True):
        if entry.get(CLIP_MARK):
            count_from_first_frame(video)
    return images or [], videos or []
