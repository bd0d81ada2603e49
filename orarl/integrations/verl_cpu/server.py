"""The rollout server: a copy of the model that answers verl's single requests in batches, and reads their media."""

import asyncio
import hashlib
import itertools
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.model import get_hf_auto_model_class
from verl.utils.tokenizer import build_multimodal_processor_inputs, get_processor_token_id
from verl.workers.rollout.replica import TokenOutput
from verl.workers.rollout.utils import get_vision_placeholder_token_ids, qwen2_5_vl_dedup_image_tokens

from orarl.errors import OraRLError
from orarl.integrations.verl_cpu import SAMPLE_NUMBER
from orarl.integrations.verl_plugin import switch
from orarl.models.cpu.generation import Media, Request, Response, Sampler, Sampling
from orarl.models.loading import load_whole
from orarl.models.turns import find_stop_ids
from orarl.models.video_tokens import has_timestamps, placeholder

_GRIDS = ("image_grid_thw", "video_grid_thw")
_INPUTS = ("pixel_values", "pixel_values_videos", *_GRIDS)


@dataclass(frozen=True, eq=False)
class SeenMedia(Media):
    prompt: tuple[int, ...]  # with a token for each patch


class MediaReader:
    """Turns a request's images and videos into the model's inputs, once for all the requests that share them.

    It treats placeholders as verl's vLLM server does, so that a prompt which would go wrong there does here.
    """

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


def load_model(model_config: Any) -> Any:
    return load_whole(
        get_hf_auto_model_class(model_config.hf_config),
        model_config.local_path,
        config=model_config.hf_config,
        dtype=torch.float32,
        attn_implementation=None,  # transformers' default for the model, whichever the trainer has
        trust_remote_code=model_config.trust_remote_code,
    )


class RolloutServer:
    def __init__(self, config: Any, model_config: Any) -> None:
        model_config = omega_conf_to_dataclass(model_config)
        self._config = config
        self._stop_ids = find_stop_ids(model_config.tokenizer, model_config.generation_config)
        self._banned_ids = tuple(get_vision_placeholder_token_ids(model_config.processor))
        self._media = MediaReader(model_config.processor)
        self._model = load_model(model_config)
        for weight in self._model.parameters():  # The rotary frequencies keep their precision.
            weight.data = weight.data.to(getattr(torch, config.dtype))
        self._weights = self._model.state_dict()
        self._loaded: set[str] = set()
        self._version = 0
        self._times_asked: Counter[tuple[tuple[int, ...], int]] = Counter()
        self._sampler = Sampler(self._model, config.max_num_seqs)
        self._callers: dict[Response, asyncio.Future[str]] = {}
        self._serving: asyncio.Task[None] | None = None
        self._is_open = asyncio.Event()  # Requests wait while the asynchronous trainer updates the weights.
        self._is_open.set()

    async def load_weights(self, weights: dict[str, np.ndarray]) -> None:
        for name, value in weights.items():
            if name not in self._weights:
                raise OraRLError(f"The CPU rollout cannot run this architecture: it has no weight named {name}.")
            self._weights[name].copy_(torch.tensor(value))
            self._loaded.add(name)

    async def finish_loading(self, version: int | None) -> None:
        if stale := sorted(self._weights.keys() - self._loaded):
            raise OraRLError(f"The CPU rollout cannot run this architecture: the trainer did not send {stale[0]}.")
        self._version = version or 0
        self._loaded.clear()
        self._times_asked.clear()
        self._sampler = Sampler(self._model, self._config.max_num_seqs)

    async def abort_all_requests(self) -> None:
        """Return each response as far as it has got. verl asks for the rest after `resume_generation`."""
        self._is_open.clear()
        if self._serving is not None:
            await self._serving
        self._sampler = Sampler(self._model, self._config.max_num_seqs)
        while self._callers:
            self._callers.popitem()[1].set_result("aborted")

    async def resume_generation(self) -> None:
        self._is_open.set()

    async def generate(
        self, request_id: str, prompt_ids: list[int], sampling_params: dict[str, Any], **media: Any
    ) -> TokenOutput:
        while not self._is_open.is_set():
            await self._is_open.wait()
        if media.get("audio_data"):
            raise OraRLError("The CPU rollout reads no audio. Train on it with a GPU.")
        seen = self._media.read(prompt_ids, *map(media.get, ("image_data", "video_data", "mm_processor_kwargs")))
        options = dict(sampling_params)
        wants_log_probs = options.pop("logprobs", False)
        prompt = tuple(prompt_ids) if seen is None else seen.prompt
        request = self._read_request(prompt, seen, options)
        response = Response(request, self._read_sampling(options))
        self._callers[response] = answered = asyncio.get_running_loop().create_future()
        self._sampler.waiting.append(response)
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._serve())
        stop_reason = await answered
        length = {switch.PROMPT_LENGTH: len(prompt)} if request_id.startswith(switch.REQUEST_MARK) else {}
        return TokenOutput(
            token_ids=response.token_ids,
            log_probs=response.log_probs if wants_log_probs else None,
            stop_reason=stop_reason,
            extra_fields={"global_steps": self._version} | length,
        )

    def _read_request(self, prompt: tuple[int, ...], media: Media | None, options: dict[str, Any]) -> Request:
        """Take the length limit and the seed out of `options`."""
        config = self._config
        max_tokens = options.pop("max_tokens", None) or options.pop("max_new_tokens", None) or config.response_length
        context = config.max_model_len or config.prompt_length + config.response_length
        if len(prompt) >= context:
            raise OraRLError(f"A prompt of {len(prompt)} tokens leaves no room to answer in a context of {context}.")
        # Each rollout of each step has its own seed, whichever rank serves it and whatever else arrives in between.
        number = options.pop(SAMPLE_NUMBER, 0)
        key = prompt if media is None else (media.digest,)
        seed = hash((config.seed or 0, self._times_asked[key, number], self._version, key, number))
        self._times_asked[key, number] += 1  # The data may hold a prompt twice.
        return Request(prompt, min(max_tokens, context - len(prompt)), options.pop("seed", seed), media)

    def _read_sampling(self, options: dict[str, Any]) -> Sampling:
        stop_ids = frozenset(options.pop("stop_token_ids", None) or ())
        if not options.pop("ignore_eos", self._config.ignore_eos):
            stop_ids |= self._stop_ids
        if unknown := options.keys() - {"temperature", "top_k", "top_p", "repetition_penalty"}:
            raise OraRLError(f"The CPU rollout does not support the sampling settings {sorted(unknown)}.")
        is_raw = self._config.logprobs_mode == "raw_logprobs"
        return Sampling(**options, stop_ids=stop_ids, banned_ids=self._banned_ids, raw_logprobs=is_raw)

    async def _serve(self) -> None:
        while self._callers and self._is_open.is_set():
            try:
                for response in await asyncio.to_thread(self._sampler.advance):
                    self._callers.pop(response).set_result("completed")
            except Exception as error:  # Every caller must get it, or the trainer would wait for ever.
                self._sampler = Sampler(self._model, self._config.max_num_seqs)
                while self._callers:
                    self._callers.popitem()[1].set_exception(error)
