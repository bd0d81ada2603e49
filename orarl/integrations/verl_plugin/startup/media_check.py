"""Checks the first samples' images and videos at the start, because verl's V1 trainer only logs a prompt that fails."""

import asyncio
from collections.abc import Sequence
from typing import Any

from omegaconf import DictConfig
from verl.utils.tokenizer.continuous_token_wiring import create_continuous_token_builder

from orarl.data.media import REMOTE
from orarl.data.samples import Sample, describe
from orarl.data.verl_layout import find_media
from orarl.errors import OraRLError
from orarl.integrations.verl_plugin.rollout.requests import NO_VIDEO_UNDER_SGLANG

_CHECK_ALL = "`orarl data check` lists all such samples."


def check_media(samples: Sequence[Sample], dataset: Any, model: Any, config: DictConfig) -> None:
    """Raise if a file is missing. Also read the first image and the first video in the way that the run will."""
    firsts: dict[str, Sample] = {}
    for sample in samples:
        contents = (message["content"] for message in sample["raw_prompt"] if isinstance(message["content"], list))
        parts = [part for content in contents for part in content if part.get("type") in ("image", "video")]
        for part in parts:
            firsts.setdefault(part["type"], sample)
        if config.data.custom_cls.path:
            continue  # a custom data set may find its files in its own way
        for media in find_media([part for part in parts if isinstance(part.get(part["type"]), str)]):
            if media.is_missing and not media.path.startswith(REMOTE):
                raise OraRLError(f"[{describe(sample)}] needs {media}, which is not on this node. {_CHECK_ALL}")
    if "video" in firsts and config.actor_rollout_ref.rollout.name == "sglang":
        raise OraRLError(f"[{describe(firsts['video'])}] has a video. {NO_VIDEO_UNDER_SGLANG}")
    if hasattr(dataset, "process_multi_modal_info"):
        for sample in firsts.values():
            _check_prompt(sample, dataset, model, config)


def require_processor(model: Any) -> None:
    if model.processor is None:
        raise OraRLError(
            f"The data has images or videos, but verl has no processor for {model.path}. It supports those of Qwen-VL, "
            "GLM-4V, Mllama and Gemma 4, and they need torchvision: in orarl's folder, run pip install '.[media]'."
        )


def _check_prompt(sample: Sample, dataset: Any, model: Any, config: DictConfig) -> None:
    require_processor(model)
    data = config.data
    messages = list(sample["raw_prompt"])
    builder = create_continuous_token_builder(
        model.tokenizer,
        hf_model_type=model.hf_config.model_type,
        chat_template_kwargs=data.get("apply_chat_template_kwargs"),
        mm_processor_kwargs=data.get("mm_processor_kwargs"),
        processor=model.processor,
    )
    try:
        patch_size = getattr(model.processor.image_processor, "patch_size", 14)
        images, videos, audios = asyncio.run(dataset.process_multi_modal_info(messages, patch_size, data))
        length = len(builder.build_initial_tokens(messages, images=images, videos=videos, audios=audios))
    except Exception as error:  # decoders raise many kinds, and qwen-vl-utils hides the first behind its fallback's
        raise OraRLError(
            f"verl cannot read the media of [{describe(sample)}]: {error.__context__ or error!r}. {_CHECK_ALL} "
            "If it finds none, install torchcodec with FFmpeg, or decord: qwen-vl-utils reads videos with them."
        ) from error
    limit = config.actor_rollout_ref.rollout.prompt_length
    if length > limit:
        raise OraRLError(
            f"With its media, [{describe(sample)}] takes {length} tokens, over data.max_prompt_length={limit}. Raise "
            "that, or prepare the data with a lower --max-frames, --frame-pixels or --image-pixels."
        )
