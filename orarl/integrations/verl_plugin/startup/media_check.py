"""Checks of the first samples' images and videos, before any weights load. verl's V1 only logs a prompt that fails."""

import asyncio
from collections.abc import Sequence
from typing import Any

from omegaconf import DictConfig
from verl.utils.tokenizer.continuous_token_wiring import create_continuous_token_builder

from orarl.data.media import REMOTE
from orarl.data.samples import Sample, describe
from orarl.data.verl_layout import find_media
from orarl.errors import OraRLError

_CHECK_ALL = "`orarl data check` lists all such samples."


def check_media(samples: Sequence[Sample], dataset: Any, model: Any, config: DictConfig) -> None:
    """All their files must exist. The first with an image and the first with a video are read as the run will."""
    firsts: dict[str, Sample] = {}
    for sample in samples:
        contents = (message["content"] for message in sample["raw_prompt"] if isinstance(message["content"], list))
        parts = [part for content in contents for part in content if part.get("type") in ("image", "video")]
        for part in parts:
            firsts.setdefault(part["type"], sample)
        paths = [part for part in parts if isinstance(part.get(part["type"]), str)]
        for media in () if config.data.custom_cls.path else find_media(paths):  # that may find files in its own way
            if media.is_missing and not media.path.startswith(REMOTE):
                raise OraRLError(f"[{describe(sample)}] needs {media}, which is not on this node. {_CHECK_ALL}")
    for sample in firsts.values() if hasattr(dataset, "process_multi_modal_info") else ():
        _check_prompt(sample, dataset, model, config)


def require_processor(model: Any) -> None:
    """Call this for data with media."""
    if model.processor is None:
        raise OraRLError(
            f"The data has images or videos, but verl has no processor for {model.path}. It supports those of Qwen-VL, "
            "GLM-4V, Mllama and Gemma 4, and they need torchvision: in orarl's folder, run pip install '.[media]'."
        )


def _check_prompt(sample: Sample, dataset: Any, model: Any, config: DictConfig) -> None:
    require_processor(model)
    data, messages = config.data, list(sample["raw_prompt"])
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
    if length > (limit := config.actor_rollout_ref.rollout.prompt_length):
        raise OraRLError(
            f"With its media, [{describe(sample)}] takes {length} tokens, over data.max_prompt_length={limit}. Raise "
            "that, or prepare the data with a lower --max-frames, --frame-pixels or --image-pixels."
        )
